"""The language of `where` and `filter`. A test is parsed into Arrow calls, and never run as code."""

import ast
import functools
import itertools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.files import MAX_NESTING
from reelfeed.datasets.rows import (
    NO_TEXT,
    Rows,
    column_key,
    is_list_of_texts,
    join_variants,
    read_numbers,
    whole_characters,
)
from reelfeed.errors import SettingsError
from reelfeed.settings import suggest
from reelfeed.tables import map_chunks

SCORES = ("motion", "sharpness", "brightness")
"""Those of MEASURED for which every frame is decoded, once something names them."""
MEASURED = (
    *("path", "caption", "label", "kind", "width", "height", "frames", "fps", "duration", "size_bytes"),
    *("has_audio", *SCORES),
)
"""What a scan can tell of every file, in any format."""
IS_TESTED = "is_tested"  # a further column of records, true where `where` has had all that it names

_MAX_CHARACTERS = 10_000
_EXAMPLE = "aesthetic_score >= 5 and camera_motion in ['static', 'pan_left']"
_QUOTED = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_COMPARISONS = {
    ast.Eq: pc.equal,
    ast.NotEq: pc.not_equal,
    ast.Lt: pc.less,
    ast.LtE: pc.less_equal,
    ast.Gt: pc.greater,
    ast.GtE: pc.greater_equal,
}
_Value = bool | int | float | Decimal | str
_LONG_NUMBERS = range(2**53, 10**30)  # Whole ones, such as ids, whose last digits a float would lose.


def apply_filter(rows: Rows, where: str) -> pa.Array:
    """The reason of each row that does not pass; null for those that do. A blank value passes no test."""
    verdicts, unreadable = Filter(where, rows.table.column_names, rows.name).run(rows)
    return why_left_out(pc.invert(pc.fill_null(verdicts, False)), unreadable, where)


def why_left_out(failed: pa.Array, unreadable: Sequence[pa.Array], where: str) -> pa.Array:
    left_out = f"Left out by `where` {where!r}."
    return map_chunks(
        lambda fails, *own: pc.if_else(fails, pc.coalesce(*own, left_out), NO_TEXT), failed, *unreadable
    )


@functools.lru_cache(4096)
def is_named(key: str, test: str) -> bool:
    """Whether a test has a column's key in it, outside quotes."""
    return bool(key) and any(match.lastgroup for match in _spellings({"key": key}).finditer(test))


@functools.lru_cache(16)
def nested_keys(test: str) -> tuple[str, ...]:
    """Those such as `meta.score`, which no list of a dataset's columns has."""
    found = re.finditer(rf"{_QUOTED}|(?<![\w.])(?P<key>[^\W\d]\w*(?:\.\w+)+)", test)
    return tuple(column_key(match["key"]) for match in found if match["key"])


def _spellings(keys: Mapping[str, str]) -> re.Pattern[str]:
    """Matches text in quotes, and each key as the group of its name."""
    groups = (f"(?P<{name}>{'[ _-]+'.join(map(re.escape, key.split('_')))})" for name, key in keys.items())
    return re.compile(rf"{_QUOTED}|(?<![\w.])(?:{'|'.join(groups)})(?![\w.])", re.IGNORECASE)


def _exactly(texts: pa.Array, numbers: pa.Array) -> pa.Array:
    """For a comparison with one of `_LONG_NUMBERS`, beside which fractions do not count."""
    whole = pc.if_else(pc.match_substring_regex(texts, r"^-?\d{1,31}$"), texts, NO_TEXT)
    bounded = pc.max_element_wise(
        pc.min_element_wise(numbers, 1e31, skip_nulls=False), -1e31, skip_nulls=False
    )
    return pc.coalesce(*(each.cast(pa.decimal128(38)) for each in (whole, bounded)))


class Filter:
    """A test of rows. `keys` are the columns that it names, whether or not they are among the `known`."""

    def __init__(self, text: str, known: Collection[str], name: str, subject: str = "`where`") -> None:
        self._text, self._known, self._name, self._subject = text, known, name, subject
        if len(text) > _MAX_CHARACTERS:
            raise SettingsError(
                f"{subject} is longer than {_MAX_CHARACTERS} characters. Filter the table itself."
            )
        # Headers may hold spaces or be keywords, so each gives way to a plain name outside quotes.
        named = (key for key in (*known, *nested_keys(text)) if is_named(key, text))
        keys = sorted(named, key=len, reverse=True)
        self._stand_ins = {f"column_{index}_": key for index, key in enumerate(keys)}
        plain = _spellings(self._stand_ins).sub(lambda match: match.lastgroup or match[0], text)
        try:
            with warnings.catch_warnings(action="ignore"):  # Python's advice on its own syntax
                self._test = ast.parse(plain.strip(), mode="eval").body
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise self._refuse("it is not a comparison of known columns (equality is ==)") from None
        level: list[ast.AST] = [self._test]
        for _ in range(MAX_NESTING):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise self._refuse(f"it is nested more than {MAX_NESTING} deep")
        called = {node.func for node in ast.walk(self._test) if isinstance(node, ast.Call)}
        names = (node for node in ast.walk(self._test) if isinstance(node, ast.Name) and node not in called)
        self.keys = list(dict.fromkeys(map(self._key, names)))

    def require(self, available: Collection[str], hint: str = "") -> None:
        for key in self.keys:
            if key not in available:
                raise SettingsError(
                    f"{self._subject} (text needs quotes): {self._name} has no column {key!r}. "
                    f"{suggest(key, available)} {hint}".rstrip()
                )

    def run(self, rows: Rows) -> tuple[pa.Array, list[pa.Array]]:
        """Each row's verdict, null if it rests on a blank, and for some columns why values are no numbers."""
        self._rows, self._unreadable = rows, list[pa.Array]()
        return self._evaluate(self._test), self._unreadable

    def _key(self, node: ast.Name) -> str:
        return self._stand_ins.get(node.id) or column_key(node.id)

    def _evaluate(self, node: ast.expr) -> pa.Array:
        match node:
            case ast.BoolOp(op, values):
                combine = pc.and_kleene if isinstance(op, ast.And) else pc.or_kleene
                return functools.reduce(combine, map(self._evaluate, values))
            case ast.UnaryOp(ast.Not(), operand):
                return pc.invert(self._evaluate(operand))
            case ast.Compare(left, ops, others):
                steps = zip(ops, itertools.pairwise([left, *others]), strict=True)
                return functools.reduce(pc.and_kleene, (self._compare(op, *sides) for op, sides in steps))
            case ast.Name():
                return self._column(node, True)
        raise self._refuse("only comparisons, and, or, not and brackets are allowed")

    def _compare(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> pa.Array:
        if isinstance(op, ast.In | ast.NotIn):
            found = self._contains(left, right)
            return found if isinstance(op, ast.In) else pc.invert(found)
        if type(op) not in _COMPARISONS:
            raise self._refuse("compare with ==, !=, <, <=, >, >=, in or not in")
        compare = _COMPARISONS[type(op)]
        if isinstance(left, ast.Name) and isinstance(right, ast.Name):
            return compare(self._column(left, 0), self._column(right, 0))
        if isinstance(right, ast.Name):
            return compare(self._value(left), self._column(right, self._value(left)))
        return compare(self._column(left, self._value(right)), self._value(right))

    def _contains(self, left: ast.expr, right: ast.expr) -> pa.Array:
        if isinstance(right, ast.List | ast.Tuple | ast.Set) and right.elts:
            values = [self._value(item) for item in right.elts]
            columns = {
                type(value): self._column(left, value) for value in {type(v): v for v in values}.values()
            }
            return functools.reduce(pc.or_kleene, (pc.equal(columns[type(value)], value) for value in values))
        word = self._value(left) if isinstance(left, ast.Constant) else None
        if not isinstance(word, str):
            raise self._refuse("write either column in ['a', 'b'] or 'word' in column")
        return pc.match_substring(self._column(right, word), word, ignore_case=True)

    def _column(self, node: ast.expr, like: _Value) -> pa.Array:
        """A column, as the kind of value that it is compared with."""
        if not isinstance(node, ast.Name):
            raise self._refuse("one side of each comparison must be a column")
        key = self._rows.require(self._key(node), f"{self._subject} (text needs quotes)")
        if isinstance(like, str):
            if is_list_of_texts((column := self._rows.column(key)).type):
                return map_chunks(join_variants, column)
            return self._rows.text(key)
        if isinstance(like, bool):
            words = pa.array(["false", "true", "0", "1", "no", "yes"])
            return pa.array([False, True] * 3).take(pc.index_in(pc.utf8_lower(self._rows.text(key)), words))
        numbers, unreadable = read_numbers(self._rows, key)
        self._unreadable.append(unreadable)
        return map_chunks(_exactly, self._rows.text(key), numbers) if isinstance(like, Decimal) else numbers

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(bool() | str() as value) if whole_characters(str(value)) == str(value):
                return value
            case ast.Constant(int() as number) if number in _LONG_NUMBERS:
                return Decimal(number)
            case ast.Constant(int() | float() as number) if abs(number) < 1e300:
                return float(number)
            case ast.UnaryOp(ast.USub(), operand) if not isinstance(size := self._value(operand), bool | str):
                return size.copy_negate() if isinstance(size, Decimal) else -size
        raise self._refuse("a value must be a number, True, False or text in quotes")

    def _refuse(self, cause: str) -> SettingsError:
        columns = ", ".join(
            dict.fromkeys([*self._known, *MEASURED] if "where" in self._subject else self._known)
        )
        return SettingsError(
            f'{self._subject} cannot be {self._text[:200]!r}: {cause}. An example is "{_EXAMPLE}". '
            f"The columns of {self._name} are {columns}."
        )
