"""The `where` option: a test on a table's columns. It is parsed into Arrow calls, and never run as code."""

import ast
import functools
import itertools
import re
import warnings

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.files import MAX_NESTING
from reelfeed.datasets.rows import NO_TEXT, Rows, read_numbers, whole_characters
from reelfeed.errors import SettingsError
from reelfeed.tables import map_chunks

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
_Value = bool | int | float | str


def apply_filter(rows: Rows, where: str) -> pa.Array:
    """The reason of each row that does not pass; null for those that do. A blank value passes no test."""
    test = _Test(rows, where)
    failed = pc.invert(pc.fill_null(test.evaluate(test.parse()), False))
    left_out = f"Left out by `where` {where!r}."
    return map_chunks(
        lambda fails, *unreadable: pc.if_else(fails, pc.coalesce(*unreadable, left_out), NO_TEXT),
        failed,
        *test.unreadable,
    )


class _Test:
    def __init__(self, rows: Rows, where: str) -> None:
        self._rows, self._where = rows, where
        self._keys: dict[str, str] = {}
        self.unreadable: list[pa.Array] = []

    def parse(self) -> ast.expr:
        if len(self._where) > _MAX_CHARACTERS:
            raise SettingsError(
                f"`where` is longer than {_MAX_CHARACTERS} characters. Filter the table itself."
            )
        # Headers may hold spaces or be keywords, so each gives way to a plain name outside quotes.
        keys = sorted(filter(None, self._rows.table.column_names), key=len, reverse=True)
        self._keys = {f"column_{index}_": key for index, key in enumerate(keys)}
        spellings = [
            f"(?P<{name}>{'[ _-]+'.join(map(re.escape, key.split('_')))})" for name, key in self._keys.items()
        ]
        pattern = rf"{_QUOTED}|(?<![\w.])(?:{'|'.join(spellings)})(?![\w.])"
        plain = re.sub(pattern, lambda match: match.lastgroup or match[0], self._where, flags=re.IGNORECASE)
        try:
            with warnings.catch_warnings(action="ignore"):  # Python's advice on its own syntax
                level: list[ast.AST] = [test := ast.parse(plain.strip(), mode="eval").body]
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise self._refuse("it is not a comparison of known columns (equality is ==)") from None
        for _ in range(MAX_NESTING):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise self._refuse(f"it is nested more than {MAX_NESTING} deep")
        return test

    def evaluate(self, node: ast.expr) -> pa.Array:
        match node:
            case ast.BoolOp(op, values):
                combine = pc.and_kleene if isinstance(op, ast.And) else pc.or_kleene
                return functools.reduce(combine, map(self.evaluate, values))
            case ast.UnaryOp(ast.Not(), operand):
                return pc.invert(self.evaluate(operand))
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
        key = self._keys.get(node.id) or self._rows.require(node.id, "`where` (text needs quotes)")
        if isinstance(like, str):
            return self._rows.text(key)
        if isinstance(like, bool):
            words = pa.array(["false", "true", "0", "1", "no", "yes"])
            return pa.array([False, True] * 3).take(pc.index_in(pc.utf8_lower(self._rows.text(key)), words))
        numbers, unreadable = read_numbers(self._rows, key)
        self.unreadable.append(unreadable)
        return numbers

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(bool() | str() as value) if whole_characters(str(value)) == str(value):
                return value
            case ast.Constant(int() | float() as number) if abs(number) < 1e300:
                return float(number)
            case ast.UnaryOp(ast.USub(), operand) if isinstance(size := self._value(operand), float):
                return -size
        raise self._refuse("a value must be a number, True, False or text in quotes")

    def _refuse(self, cause: str) -> SettingsError:
        columns = ", ".join(self._rows.table.column_names)
        return SettingsError(
            f'`where` cannot be {self._where[:200]!r}: {cause}. An example is "{_EXAMPLE}". '
            f"The columns of {self._rows.name} are {columns}."
        )
