"""Rewrites docs/reference/ from the commands' parsers, and from the public signatures and docstrings."""

import argparse
import functools
import importlib
import inspect
import re
import sys
from pathlib import Path

import griffe
from numpy.typing import ArrayLike

import reelfeed as rf
from reelfeed.cli import suggestions
from reelfeed.cli.flags import Parser
from reelfeed.cli.main import _COMMANDS
from reelfeed.training.options import RESUME_RULES

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
sys.path.append(str(ROOT / "tests"))
from support.surface import public_surface  # noqa: E402

NOTICE = "<!-- `make generated` writes this page. To change it, edit the help or docstring in src/. -->"
MODULES = {
    "api.md": ("rf", rf),
    "api-families.md": ("rf.families", rf.families),
    "api-editing.md": ("rf.editing", rf.editing),
    "api-synthetic.md": ("rf.synthetic", rf.synthetic),
}
RESUMING = {
    "free": ("May change", "The checkpoint remembers it, and you may give another value."),
    "launch": ("Give again", "The checkpoint does not remember it, so give it each time."),
    "data": ("New data", "It decides what each step holds, and changes only with `--new-data`."),
    "fixed": ("Fixed", "It cannot change within a run."),
}


def pages():
    """The text of each page, by its file name."""
    blocks = {"README.md": index_page(), "other-flags.md": other_flags_page()}
    blocks |= {f"{command}.md": command_page(command) for command in _COMMANDS}
    blocks |= {name: module_page(*module) for name, module in MODULES.items()}
    return {name: "\n\n".join([NOTICE, *filter(None, page)]) + "\n" for name, page in blocks.items()}


def index_page():
    yield "# Reference"
    yield "[How it works](../how-it-works.md) defines the terms that these pages use."
    yield table(
        ["Command", "What it does"], [[f"[`{name}`]({name}.md)", text] for name, text in _COMMANDS.items()]
    )
    yield "If you know a flag from another trainer, [look up its name here](other-flags.md)."
    modules = ", ".join(f"[`{prefix}`]({name})" for name, (prefix, _) in MODULES.items())
    yield f"After `import reelfeed as rf`, the Python interface is in {modules}."


def other_flags_page():
    yield "# Other trainers' flags"
    yield "These flags come from kohya's sd-scripts, musubi-tuner and diffusers' examples."
    ours = [
        (f"Use `--{option.replace('_', '-')}`. {remark}", theirs)
        for option, remark, theirs in suggestions.TRANSLATIONS
    ]
    rows = [
        [", ".join(f"`--{flag}`" for flag in theirs.split()), answer]
        for answer, theirs in [*ours, *suggestions.WITHOUT_FLAG]
    ]
    yield table(["There", "In reelfeed"], rows)


@functools.cache
def parser_of(command):
    parser = Parser()
    importlib.import_module(f"reelfeed.cli.{command}").add_flags(parser)
    return parser


def command_page(command):
    yield f"# reelfeed {command}"
    yield _COMMANDS[command]
    if any(action.const is True and action.nargs == "?" for action in parser_of(command)._actions):
        yield "A flag with no value is a switch. Follow it with `false` to turn off what is on by default."
    header, shown_elsewhere = ["Flag", "Meaning"], set()
    if command == "train":
        header.append("On resuming")
        yield "The last column says what may happen to a flag when a run resumes."
        yield "\n".join(f"- **{label}.** {meaning}" for label, meaning in RESUMING.values())
    elif command == "sweep":
        yield "It also takes the flags of [`train`](train.md)."
        shown_elsewhere = {action.help for action in parser_of("train")._actions}
    for group in parser_of(command)._action_groups:
        rows = [
            [usage(action), meaning(action), resuming(action)][: len(header)]
            for action in group._group_actions
            if action.dest != "help" and action.help not in {argparse.SUPPRESS, *shown_elsewhere}
        ]
        if rows:
            title = "Arguments" if group.title == "positional arguments" else group.title
            yield f"## {title[0].upper()}{title[1:]}"
            yield table(header, rows)


def usage(action):
    is_switch = action.nargs == 0 or action.const is True
    value = "" if is_switch else action.metavar or action.dest.upper()
    flag = f"`{' '.join([*action.option_strings, value]).strip()}`"
    if choices := re.fullmatch(
        r"`(.*)\{(.*)\}(.*)`", flag
    ):  # Apart, the choices can wrap in a narrow column.
        name, listed, more = choices.groups()
        flag = f"`{name}CHOICE{more}`: " + ", ".join(f"`{choice}`" for choice in listed.split(","))
    return flag


def meaning(action):
    return re.sub(r"(?<![`\w-])--[\w-]+", r"`\g<0>`", action.help.replace("%%", "%"))


def resuming(action):
    return RESUMING[RESUME_RULES[action.dest]][0] if action.dest in RESUME_RULES else ""


def module_page(prefix, module):
    yield f"# {prefix}"
    if module is not rf:
        yield from docstring(inspect.getdoc(module))
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    members = {f"{prefix}.{name}": value for name, value in members.items() if not inspect.ismodule(value)}
    yield ", ".join(f"[`{path}`](#{path.replace('.', '').lower()})" for path in members) + "."
    for path, value in members.items():
        yield f"## {path}"
        if inspect.isfunction(value):
            yield from function(path, value)
        elif inspect.isclass(value):
            yield from class_section(path, value)
        else:
            yield f"Another name for `{annotation(value)}`."


def class_section(path, cls):
    public = {*rf.__all__, *rf.families.__all__}
    if base := next((each for each in cls.__mro__[1:] if each.__name__ in public), None):
        yield f"A subclass of `{base.__name__}`."
    own = source_of(cls.__module__)[cls.__qualname__].docstring  # A dataclass makes up a missing `__doc__`.
    text = own.value if own else ""
    yield from docstring(text)
    members = {}
    for each in reversed(cls.__mro__):
        if each.__module__.startswith("reelfeed."):
            members |= source_of(each.__module__)[each.__qualname__].members
    if "__init__" in members and any(line.startswith(f"{path}(") for line in surface()):
        yield from function(path, cls.__init__)
    public = {name: member for name, member in members.items() if f"{path}.{name}" in surface()}
    rows = [
        [f"`{name}`", code(member.annotation), member.docstring.value if member.docstring else ""]
        for name, member in public.items()
        if member.is_attribute and f"\n    {name}: " not in text
    ]
    yield table(["Attribute", "Type", "Meaning"], rows)
    for name, member in public.items():
        if member.is_function:
            yield f"### {cls.__name__}.{name}"
            yield from function(name, getattr(cls, name))


@functools.cache
def source_of(module_name):
    """Only the source holds the docstrings of attributes."""
    path = Path(sys.modules[module_name].__file__)
    return griffe.visit(module_name, path, path.read_text("utf-8"))


@functools.cache
def surface():
    return set(public_surface())


def function(name, value):
    signature = inspect.signature(value)
    parameters = {key: each for key, each in signature.parameters.items() if key != "self"}
    options = getattr(value, "option_names", ())
    own = [each.replace(annotation=each.empty) for key, each in parameters.items() if key not in options]
    if options:
        own.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    returns = annotation(signature.return_annotation)
    arrow = "" if returns in ("", "None") else f" -> {returns}"
    yield f"```text\n{name}{inspect.Signature(own)}{arrow}\n```"
    # `getdoc` would give a constructor without a docstring that of `object`.
    yield from docstring(inspect.cleandoc(value.__doc__ or ""), parameters)


def docstring(text, parameters=None):
    for section in griffe.Docstring(text or "").parse("google", warnings=False, returns_multiple_items=False):
        kind, items = section.kind.value, section.value
        if kind == "text":
            yield prose(items)
        elif kind == "parameters":
            rows = [argument(item, (parameters or {}).get(item.name)) for item in items]
            yield table(["Argument", "Type", "Default", "Meaning"], rows)
        elif kind == "attributes":
            yield table(["Attribute", "Meaning"], [[f"`{item.name}`", item.description] for item in items])
        elif kind in ("returns", "yields", "raises"):
            for item in items:
                subject = f"`{item.annotation}`. " if kind == "raises" else ""
                yield f"**{kind.capitalize()}:** {subject}{prose(item.description)}"
        elif kind == "examples":
            yield from (
                prose(part) if form.value == "text" else f"```pycon\n{part}\n```" for form, part in items
            )
        elif kind == "admonition":
            is_code = items.kind == "example"
            yield f"```text\n{items.contents}\n```" if is_code else f"{section.title}:\n\n{items.contents}"
        else:
            raise ValueError(f"Teach this script to show a docstring's section of {kind}.")


def argument(item, parameter):
    if parameter is None:
        return [f"`{item.name}`", "", "", item.description]
    default = "" if parameter.default is parameter.empty else repr(parameter.default)
    return [f"`{item.name}`", code(annotation(parameter.annotation)), code(default), item.description]


def annotation(hint):
    """A type as its source would spell it, the same in every version of Python."""
    if hint is inspect.Parameter.empty:
        return ""
    # Older NumPy writes its aliases out, with private types.
    array_types = spelling(ArrayLike).removeprefix("Union[").removesuffix("]")
    text = spelling(hint).replace(array_types, "ArrayLike").replace("Union[ArrayLike]", "ArrayLike")
    text = re.sub(r"ndarray\[tuple\[Any, \.\.\.\], dtype\[(\w+)\]\]", r"NDArray[\1]", text)
    if union := re.fullmatch(r"(Optional|Union)\[(.*)\]", text):
        text, depth = "", 0
        for character in union[2]:
            depth += {"[": 1, "]": -1}.get(character, 0)
            text += " |" if character == "," and not depth else character
        text += " | None" * (union[1] == "Optional")
    return text


def spelling(hint):
    """Without the names of modules."""
    text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
    text = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text).replace("NoneType", "None")
    return re.sub(r"(?<!['\w.])(\w+\.)+(?=\w)", "", text)


def code(text):
    return f"`{text}`" if text else ""


def prose(text):
    """Outside of code, Markdown would hide <family> as if it were HTML."""
    return re.sub(r"(?m)(^ {4}.*|`[^`]*`)|<", lambda match: match[1] or "&lt;", text)


def table(header, rows):
    """Leaves out the columns that are empty."""
    columns = [[title, "---", *cells] for title, *cells in zip(header, *rows, strict=True) if any(cells)]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in zip(*columns, strict=True))


def cell(text):
    """GitHub and MkDocs disagree about a bar in code within a table, so the code ends before it."""
    text = re.sub(r"`[^`]*`", lambda match: re.sub(r" ?\| ?", "` | `", match[0]), " ".join(text.split()))
    return prose(text).replace("|", "\\|")


if __name__ == "__main__":
    written = pages()
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in written.items():
        (FOLDER / name).write_text(text, "utf-8", newline="\n")
