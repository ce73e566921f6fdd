"""A ``where`` that is an expression: which columns it needs, and its value for some rows."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.errors import Argument, ArgumentError, Message, caller_frame, import_extra

_WHERE = Argument("where")
_TOKEN = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`|@(\w+)""")
# What pandas provides by itself, beside the functions that are called.
_CONSTANTS = {"inf", "Inf"}
# These look at one row at a time, as does all that follows ``.str`` or ``.dt``.
_OF_ONE_ROW = {"abs", "between", "isin", "isna", "isnull", "notna", "notnull", "round", "str", "dt"}
_QUOTED, _VARIABLE = "_quoted_", "_variable_"


@dataclass(frozen=True)
class Expression:
    text: str
    #: The text with a plain name for each that was in backticks, and for each variable.
    source: str
    #: The column behind each name in ``source``.
    columns: Mapping[str, str]
    #: The caller's values that the text names with ``@``.
    variables: Mapping[str, Any]
    #: Whether no row's result depends on another row, so that blocks can be evaluated apart.
    is_row_by_row: bool

    @classmethod
    def parse(cls, text: str) -> Expression:
        import_extra("pandas", extra="pandas", purpose="An expression as where")
        quoted, variables = dict[str, str](), dict[str, Any]()

        def plain(token: re.Match[str]) -> str:
            if token[2] is not None:
                quoted[name := f"{_QUOTED}{len(quoted)}"] = token[2]
                return name
            if token[3] is not None:
                variables[name := _VARIABLE + token[3]] = _callers_value(token[3])
                return name
            return token[0]

        source = " ".join(_TOKEN.sub(plain, text).strip().splitlines())
        try:
            tree = ast.parse(source, mode="eval")
        except (SyntaxError, ValueError, RecursionError) as error:
            raise _refusal(
                text,
                f"is no expression ({getattr(error, 'msg', error)}). Compare with ==, put text in "
                "quotes, and put a column's name in backticks if it has spaces.",
            ) from None
        called = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        names = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and id(n) not in called]
        columns = {n: quoted.get(n, n) for n in names if n not in variables and n not in _CONSTANTS}
        if not columns:
            raise _refusal(text, "names no column.")
        return cls(text, source, columns, variables, _is_row_by_row(tree, columns, variables))

    def evaluate(self, *values: Any) -> NDArray[np.bool_]:
        """Return the mask for these values of its columns. A missing result counts as false."""
        import pandas as pd

        frame = pd.DataFrame(dict(zip(self.columns, values, strict=True)), copy=False)
        try:
            result = self._of_frame(frame)
        except MemoryError:
            raise
        except Exception as error:  # It is the caller's own code, and may fail in any way.
            raise _refusal(self.text, f"cannot be evaluated: {error}") from error
        if not (isinstance(result, pd.Series) and result.index.equals(frame.index)):
            raise _refusal(self.text, "does not give one value for each row.")
        if result.dtype != bool and not result.dropna().isin([True, False]).all():
            raise _refusal(self.text, "gives other values than true and false. Compare them.")
        return np.asarray(result.to_numpy(bool, na_value=False))

    def _of_frame(self, frame: Any) -> Any:
        source = re.sub(rf"\b(?={_VARIABLE})", "@", self.source)
        options = {"engine": "python", "local_dict": dict(self.variables), "global_dict": {}}
        with suppress(TypeError):
            return frame.eval(source, **options)
        # pandas puts no order on categories that are only a way to store values, such as years.
        plain = [n for n, each in frame.items() if getattr(each.dtype, "ordered", None) is False]
        return frame.assign(**{n: np.asarray(frame[n]) for n in plain}).eval(source, **options)


def _callers_value(name: str) -> Any:
    frame = caller_frame()
    for scope in (frame.f_locals, frame.f_globals):
        if name in scope:
            return scope[name]
    raise ArgumentError(Message(_WHERE, f" refers to @{name}, but there is no such variable."))


def _is_row_by_row(tree: ast.AST, columns: Mapping[str, str], variables: Mapping[str, Any]) -> bool:
    def has_column(nodes: Sequence[ast.AST]) -> bool:
        inner = (each for node in nodes for each in ast.walk(node))
        return any(isinstance(each, ast.Name) and each.id in columns for each in inner)

    def is_safe(node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            is_accessed = getattr(node.value, "attr", "") in ("str", "dt") and node.attr != "cat"
            return is_accessed or node.attr in _OF_ONE_ROW or not has_column([node])
        if isinstance(node, ast.Call):
            is_callers = getattr(node.func, "id", "") in variables
            takes_whole = is_callers or isinstance(node.func, ast.Attribute)
            return not (takes_whole and has_column([*node.args, *node.keywords]))
        if isinstance(node, ast.Compare):
            pairs = zip(node.ops, node.comparators, strict=True)
            return not has_column([b for op, b in pairs if isinstance(op, ast.In | ast.NotIn)])
        return not isinstance(node, ast.Subscript) or getattr(node.value, "attr", "") == "str"

    # An array may have an entry for each of all the rows.
    has_arrays = any(getattr(value, "shape", ()) for value in variables.values())
    return not has_arrays and all(map(is_safe, ast.walk(tree)))


def _refusal(text: str, problem: str) -> ArgumentError:
    return ArgumentError(Message(_WHERE, f" is {text!r}, which {problem}"))
