"""Flags, their help and recipe keys, all derived from `Settings` classes."""

import argparse
import collections
import dataclasses
import functools
import itertools
import logging
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NoReturn

from reelfeed import storage
from reelfeed.cli.printing import as_flags
from reelfeed.cli.recipes import read_texts
from reelfeed.cli.suggestions import answer
from reelfeed.errors import SettingsError
from reelfeed.settings import Settings, names_of, warn_on_rank0, warning_only_of, without_none

_HELP_COLUMNS = 100
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_log = logging.getLogger(__name__)
_QUOTE_IT = (
    "If the shell expanded a pattern, put it in quotes, as in 'shard-{000..099}.tar'. You can also pass the "
    "tars' folder, or a text file with a tar on each line."
)


class Parser(argparse.ArgumentParser):
    """An argument parser whose every argument can also stand in a YAML recipe, under the flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, usage=argparse.SUPPRESS, **options)
        self.add_argument("--config", metavar="FILE", help="A YAML recipe of flags. Flags given here win.")
        self._short_help: tuple[Mapping[str, Sequence[str]], str] | None = None
        self._takes_several = False
        self.differs_from_training: Sequence[str] = ()
        """Keys that are passed over in a training recipe, where they mean something else."""
        self.reads_itself: Sequence[str] = ()
        """Keys of a recipe that this command uses, although they are none of its flags."""

    def take_several_datasets(self) -> None:
        """Further words after DATA, or a recipe's `datasets`, then make `data` a list."""
        self._takes_several = True

    def shorten_help(self, groups: Mapping[str, Sequence[str]], example: str) -> None:
        """Makes --help show only these flags, by title, and adds --help-all."""
        self._short_help = groups, example
        self.add_argument("--help-all", action=_FullHelp, nargs=0, dest="help", help="Show every flag.")

    def format_help(self) -> str:
        if not self._short_help:
            return super().format_help()
        (groups, example), by_name = self._short_help, self._recipe_actions()
        by_name |= {"config": self._option_string_actions["--config"]}
        # Its length must not depend on the terminal.
        formatter = argparse.RawDescriptionHelpFormatter(self.prog, max_help_position=28, width=_HELP_COLUMNS)
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(f"{self.description} For example:\n\n{example}")
        for title, names in groups.items():
            formatter.start_section(title)
            formatter.add_arguments([by_name[name] for name in names])
            formatter.end_section()
        formatter.add_text(f"`{self.prog} --help-all` shows the other flags.")
        return formatter.format_help()

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        actions = self._recipe_actions()
        needed = [action for action in actions.values() if action.required]
        positionals = [
            action.metavar or name.upper() for name, action in actions.items() if not action.option_strings
        ]
        self.usage = " ".join([self.prog, *map(str, positionals), "[flags]"])
        for action in needed:  # The recipe may give it.
            action.required = False

        arguments = self._close_switches(arguments)
        args, unknown = self.parse_known_args(arguments)
        texts = read_texts(args.config) if args.config else {}
        is_for_training = bool(texts.keys() - actions.keys())
        others = {
            key: texts.pop(key) for key in self.differs_from_training if is_for_training and key in texts
        }
        only_in_recipe = texts.keys() - vars(args).keys()
        if args.config:
            from_recipe = argparse.Namespace(**self.convert(args.config, texts))
            args = self.parse_known_args(arguments, argparse.Namespace(**vars(from_recipe)))[0]
            # argparse resets an optional positional that is not given.
            vars(args).update(
                {name: value for name, value in vars(from_recipe).items() if getattr(args, name) is None}
            )
        if self._takes_several and isinstance(args.data, str) and args.data in arguments:
            for word in _further_data(args.data, arguments, unknown):
                args.data = [*([args.data] if isinstance(args.data, str) else args.data), word]
                unknown.remove(word)
            if "datasets" in texts:
                warn_on_rank0(f"The command's DATA takes the place of the datasets in {args.config}.")
        for word in unknown:
            remedy = (
                answer(word, self._option_string_actions)
                if word.startswith("-")
                else _QUOTE_IT
                if storage.is_tar_name(word)
                else "Join the items of a list with commas."
                + " Several DATA must follow each other directly." * self._takes_several
            )
            self.error(f"{word!r} is not understood. {remedy}")
        for action in needed:
            if getattr(args, action.dest, None) is None:
                if action.dest == "data" and "datasets" in texts:
                    self.error("DATA is required, because this command takes only one of the datasets.")
                self.error(f"{next(iter(action.option_strings), action.dest.upper())} is required.")
        self._warn_of_repeats(arguments)
        args.passed_over = self.name_passed_over(args.config, texts | others)
        args.only_in_recipe = only_in_recipe
        return args

    def name_passed_over(self, path: str, texts: Mapping[str, Any]) -> dict[str, Any]:
        """The part of a training recipe that is not for this command."""
        others = {key: text for key, text in texts.items() if key not in self._recipe_actions()}
        others |= {key: texts[key] for key in self.differs_from_training if others and key in texts}
        if self._takes_several:
            others.pop("datasets", None)
        if unused := [key for key in others if key not in self.reads_itself]:
            _log.info("This command does not use these keys of %s: %s.", path, ", ".join(unused))
        return others

    def error(self, message: str) -> NoReturn:
        see = f"See `{self.prog} --help{'-all' if self._short_help else ''}`."
        raise SettingsError(f"{message.rstrip('. ')}{'' if message.endswith('?') else '.'} {see}")

    def convert(self, path: str, texts: dict[str, Any]) -> dict[str, Any]:
        """The values of the recipe at `path`, each in its flag's type."""
        values, actions = dict[str, Any](), self._recipe_actions()
        for key, text in texts.items():
            if key == "datasets" and self._takes_several:
                if texts.get("data") is not None:
                    raise SettingsError(f"{path} has both data and datasets. List all under datasets.")
                values["data"] = _read_datasets(path, text)
                continue
            if key not in actions:
                if key in _training_keys():
                    continue
                raise SettingsError(f"{path} has the unknown key {key!r}. {answer(key, actions)}".rstrip())
            try:
                if key == "data" and isinstance(text, list):
                    is_several = self._takes_several and not all(map(storage.is_tar_name, map(str, text)))
                    values[key] = _read_datasets(path, text) if is_several else storage.as_text(text)
                elif text is not None:
                    is_one_prompt = key == "prompt" and isinstance(text, str)  # Sweeps know their runs by it.
                    values[key] = text if is_one_prompt else _convert(actions[key], text)
            except (argparse.ArgumentTypeError, ValueError) as error:
                raise SettingsError(f"{path}: {key}: {str(error).removesuffix('.')}.") from error
        return values

    def _warn_of_repeats(self, arguments: Sequence[str]) -> None:
        actions = (self._option_string_actions.get(word.partition("=")[0]) for word in arguments)
        single = (
            each for each in actions if each and not isinstance(each, _Repeated | argparse._AppendAction)
        )
        for name, count in collections.Counter(action.dest for action in single).items():
            if count > 1:
                warn_on_rank0(f"`{name}` is given {count} times, and only the last counts.")

    def _close_switches(self, arguments: Sequence[str]) -> list[str]:
        """In `--verify footage/`, the switch must not take DATA for its optional value."""
        values = {
            flag: (*_BOOLEANS, *typing.get_args(getattr(action.type, "hint", None)))
            for flag, action in self._option_string_actions.items()
            if action.nargs == "?"
        }
        return [
            f"{word}=true" if word in values and following.lower() not in values[word] else word
            for word, following in itertools.pairwise([*arguments, ""])
        ]

    def _recipe_actions(self) -> dict[str, argparse.Action]:
        own = [action for action in self._actions if action.dest not in ("help", "config")]
        return {action.dest: action for action in own if not isinstance(action, argparse._StoreFalseAction)}


def _further_data(first: str, arguments: Sequence[str], unknown: Sequence[str]) -> list[str]:
    """The words right after DATA. A stray word elsewhere is more likely a part of a flag's value."""

    def is_data(word: str) -> bool:
        return word in unknown and not word.startswith("-") and not storage.is_tar_name(word)

    starts = (place + 1 for place, word in enumerate(arguments) if word == first)
    return max((list(itertools.takewhile(is_data, arguments[start:])) for start in starts), key=len)


def _read_datasets(path: str, items: Any) -> list[dict[str, Any]]:
    """The entries of a recipe's `datasets`, with each value in its option's type."""
    from reelfeed.api.several import ENTRY_SETTINGS, read_entries

    if not isinstance(items, list) or not items:
        raise SettingsError(f"{path}: datasets must be a list, with lines such as `- data: photos/`.")
    parser, entries = Parser(), []
    parser.add_argument("data")
    for cls in ENTRY_SETTINGS:
        add_settings(parser, cls)
    actions = parser._recipe_actions()
    for number, item in enumerate(items, 1):
        texts, name = item if isinstance(item, dict) else {"data": item}, f"{path}, dataset {number}"
        for key in (key for key in texts if key not in actions):
            if key in _training_keys():
                raise SettingsError(f"{name}: {key} holds for the whole run. Move it out of datasets.")
            if texts[key] is None:
                raise SettingsError(
                    f"{name} has the unknown key {key!r}. Put a space after each colon. Between braces, text "
                    "with commas needs quotes, and a list needs [brackets]."
                )
        entries.append(parser.convert(name, texts))
    try:
        read_entries(entries)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error
    return entries


def add_settings(parser: argparse.ArgumentParser, cls: type[Settings], title: str | None = None) -> None:
    """A flag for each field. One that is not given is left out of the result, so that `given` can tell."""
    group = parser.add_argument_group(title or cls.__name__.removesuffix("Settings").lower())
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        hint = without_none(hints[field.name])
        shown = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        default = "" if shown is None or shown is False or shown == "" else f" Default: {shown}."
        shape: dict[str, Any] = {
            "type": _Converter(hint, field.metadata["from_text"]),
            "metavar": _metavar(hint),
        }
        if choices := field.metadata.get("choices"):
            shape["metavar"] = "{" + ",".join(choices()) + "}"
        elif field.metadata["is_path"]:
            shape["metavar"] = "PATH"
        elif field.metadata["is_number"]:
            shape["metavar"] = "X"
        if _is_switch(hint):
            shape |= {"nargs": "?", "const": True}
        elif hint == tuple[str, ...]:
            shape |= {"action": _Repeated}
        flag = "--" + field.name.replace("_", "-")
        text = (as_flags(field.metadata["help"], lambda name: True) + default).replace("%", "%%")
        group.add_argument(flag, default=argparse.SUPPRESS, help=text, **shape)
        if field.default is True or hints[field.name] == bool | None:
            group.add_argument(
                f"--no-{flag[2:]}",
                dest=field.name,
                action="store_false",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )


def given(args: argparse.Namespace, *classes: type[Settings]) -> dict[str, Any]:
    """The options of these classes that a flag or the recipe set."""
    return {name: getattr(args, name) for name in names_of(*classes) if name in args}


def sharing_recipe(args: argparse.Namespace, *classes: type[Settings]) -> AbstractContextManager[None]:
    """A recipe's keys of these classes may be there for another command, so they are not warned of."""
    return warning_only_of(vars(args).keys() - args.only_in_recipe.intersection(names_of(*classes)))


class _FullHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


class _Repeated(argparse.Action):
    """A flag that is given once for each item. Together they replace a recipe's list."""

    def __call__(self, parser: object, args: argparse.Namespace, items: Any, flag: str | None = None) -> None:
        given_here = vars(args).setdefault("_repeated", {})
        given_here[self.dest] = given_here.get(self.dest, ()) + items
        setattr(args, self.dest, given_here[self.dest])


class _Converter:
    """From a flag's text, or a recipe's list of texts, to a field's type. `Settings` checks the value."""

    def __init__(self, hint: Any, from_text: Callable[[str], Any] | None = None) -> None:
        self.hint, self._from_text = hint, from_text

    def __call__(self, text: str | list[str]) -> Any:
        if typing.get_origin(self.hint) is tuple and isinstance(text, str | list):
            item = typing.get_args(self.hint)[0]
            if isinstance(text, str):  # Text may hold commas of its own.
                text = [text] if item is str else text.strip("[]").split(",")
            return tuple(map(_Converter(item, self._from_text), text))
        if not isinstance(text, str):
            raise argparse.ArgumentTypeError(f"one value is wanted, not {text}")
        if typing.get_origin(self.hint) is Literal:
            if _is_switch(self.hint) and text.lower() in _BOOLEANS:
                return _BOOLEANS[text.lower()]
            return next(
                (choice for choice in typing.get_args(self.hint) if str(choice) == text.strip()), text
            )
        try:
            return _BOOLEANS[text.lower()] if self.hint is bool else (self._from_text or self.hint)(text)
        except (KeyError, ValueError) as error:
            kinds = {bool: "true or false", int: "a whole number", float: "a number"}
            wanted = error if self._from_text else kinds[self.hint]
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None


def _convert(action: argparse.Action, text: Any) -> Any:
    if isinstance(action.type, _Converter):
        return action.type(text)
    is_list = isinstance(action, argparse._AppendAction)
    value = _Converter(tuple[str, ...] if is_list else bool if action.nargs == 0 else action.type or str)(
        text
    )
    for item in value if is_list else [value]:
        if action.choices and item not in action.choices:
            raise argparse.ArgumentTypeError(f"{item!r} is not one of {', '.join(action.choices)}")
    return list(value) if is_list else value


def _is_switch(hint: Any) -> bool:
    return hint is bool or any(choice is True for choice in typing.get_args(hint))


def _metavar(hint: Any) -> str:
    if typing.get_origin(hint) is tuple:
        item = typing.get_args(hint)[0]
        return "TEXT" if item is str else f"{_metavar(item)},..."
    if typing.get_origin(hint) is Literal:
        return "{" + ",".join(map(str, typing.get_args(hint))).replace("True,False", "true,false") + "}"
    return {bool: "true|false", int: "N", float: "X", str: "TEXT"}[hint]


@functools.cache
def _training_keys() -> set[str]:
    """One training recipe also serves the other commands, which pass over what is not theirs."""
    from reelfeed.training.options import RESUME_RULES

    return {
        "data",
        "datasets",
        "model",
        "output",
        "cache",
        "gpu",
        "world_size",
        "host_gb",
        *RESUME_RULES,
    }
