"""The allow-list of elementwise functions. Any other function might combine a block's elements."""

from __future__ import annotations

import datetime
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.array import chunk
from dask.utils import funcname

from dask_sampling.errors import SamplingError
from dask_sampling.sources.elementwise import Call, Elementwise
from dask_sampling.sources.source import scipy_sparse
from dask_sampling.sources.steps import Field, Mapped, Step

# Larger formulas would be slow to plan, and too deep to pickle.
_MOST_DEPTH, _MOST_WEIGHT = 64, 2000

_SCALARS = (numbers.Number, np.generic, str, bytes, datetime.date, datetime.timedelta, type(None))
_COMPARISONS = {getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SUMS = {operator.add, operator.sub, np.add, np.subtract}
_PRODUCTS, _QUOTIENTS = {operator.mul, np.multiply}, {operator.truediv, np.true_divide}
_SIGNS = {operator.neg, operator.abs, np.negative, np.absolute}

#: The elementwise functions other than ufuncs, each with its number of positional inputs. A further
#: positional argument could be an output.
_ELEMENTWISE: dict[Any, int] = {
    **dict.fromkeys([*_COMPARISONS, operator.add, operator.sub, operator.mul, operator.pow], 2),
    **dict.fromkeys([operator.truediv, operator.floordiv, operator.mod, np.isclose], 2),
    **dict.fromkeys([operator.and_, operator.or_, operator.xor], 2),
    **dict.fromkeys([operator.lshift, operator.rshift, np.angle], 2),
    **dict.fromkeys([operator.neg, operator.pos, operator.abs, operator.invert], 1),
    **dict.fromkeys([np.real, np.imag, np.isreal, np.iscomplex, np.sinc, np.i0], 1),
    **dict.fromkeys([np.round, np.around, np.fix, np.nan_to_num, chunk.astype], 1),
    **dict.fromkeys([np.where, np.clip], 3),
}
_KEYWORDS = {"astype_dtype", "dtype", "casting", "order", "subok", "decimals"}
_KEYWORDS |= {"nan", "posinf", "neginf", "rtol", "atol", "equal_nan"}


class NotAView(Exception):
    """Says what keeps a dask array from being read as a view."""

    @classmethod
    def at(cls, step: str) -> NotAView:
        return cls(f"the step {step!r} is not known to keep elements apart")


#: The exceptions that mean a library's internals are not as expected, or that a source cannot be
#: opened here.
SURPRISES = (NotAView, SamplingError, AttributeError, LookupError, TypeError, ValueError)


def is_named(value: object, package: str, *names: str) -> bool:
    """Tell whether this is one of a package's private functions or classes, which may move."""
    home = str(getattr(value, "__module__", "")).partition(".")[0]
    return home == package and getattr(value, "__qualname__", None) in names


class Function:
    """A function that dask applies to each block. ``literals`` are its non-array arguments."""

    def __init__(
        self, function: Callable[..., Any], literals: Mapping[int, Any], keywords: Mapping[str, Any]
    ) -> None:
        self.call = Call(partial(function, **keywords), literals)
        self.literals, self.keywords = literals, dict(keywords)
        if is_named(function, "dask", "_enforce_dtype"):
            del self.keywords["enforce_dtype"]
            function = self.keywords.pop("enforce_dtype_function")
        if isinstance(function, partial) and not function.args:
            self.keywords, function = {**function.keywords, **self.keywords}, function.func
        self.function, self.name = function, funcname(function)
        self._allowed: set[tuple[bool, ...]] = set()

    def __call__(self, operands: Sequence[Step]) -> Step:
        function, keywords, (first, *_) = self.function, self.keywords, operands
        if function in (np.transpose, np.swapaxes) and not self.literals:
            # In this empty array, axis i has length i, so the result's shape is the permutation.
            return first.transposed(function(np.empty(range(len(first.shape))), **keywords).shape)
        is_sparse = tuple([operand.sparse is not None for operand in operands])
        if function is chunk.getitem and _is_field(self.literals.get(1)) and not any(is_sparse):
            self.name, name = "field", self.literals[1]
            if isinstance(name, str) and first.dtype[name].shape:
                return Mapped.whole(Field(first, name))
        elif is_sparse not in self._allowed:
            if not self._is_elementwise(len(operands)) or not self._keeps_sparse(is_sparse):
                raise NotAView.at(self.name)
            self._allowed.add(is_sparse)
        result = Elementwise.of(self.call, operands)
        if result.depth > _MOST_DEPTH or result.weight > _MOST_WEIGHT:
            raise NotAView(f"{self.name!r} ends a formula that is too long to follow")
        return result

    def _is_elementwise(self, operands: int) -> bool:
        function, count = self.function, operands + len(self.literals)
        keywords = {name: value for name, value in self.keywords.items() if "dtype" not in name}
        if function is chunk.astype:
            keywords.pop("copy", None)
            target = np.dtype(self.keywords["astype_dtype"])
            # NumPy would choose the length or the unit from the values that it is given.
            if not target.itemsize or (target.kind in "mM" and "[" not in target.str):
                return False
        if not keywords.keys() <= _KEYWORDS:
            return False
        if not all(map(_is_scalar, (*self.literals.values(), *keywords.values()))):
            return False
        if isinstance(function, np.ufunc):
            # A ufunc from np.frompyfunc has only this object loop, and may run any code.
            is_compiled = function.types != [f"{'O' * function.nin}->O"]
            is_plain = function.signature is None and function.nout == 1
            return is_compiled and is_plain and count == function.nin
        return _ELEMENTWISE.get(function) == count

    def _keeps_sparse(self, is_sparse: tuple[bool, ...]) -> bool:
        """Tell whether SciPy also applies the function elementwise, with a sparse result."""
        function = self.function
        if not any(is_sparse):
            return True
        if len(is_sparse) > 1:
            divides = function in _QUOTIENTS and is_sparse == (True, False)
            return divides or (all(is_sparse) and function in _SUMS | _COMPARISONS)
        if self.literals:
            divides = function in _QUOTIENTS and 1 in self.literals
            return divides or function in _PRODUCTS | _COMPARISONS
        # NumPy calls a matrix's method of the ufunc's name.
        is_method = isinstance(function, np.ufunc) and hasattr(scipy_sparse().csr_matrix, self.name)
        return is_method or function in _SIGNS or function is chunk.astype


def _is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS) or (type(value) is np.ndarray and not value.ndim)


def _is_field(index: object) -> bool:
    names = index if isinstance(index, list) else [index]
    return bool(names) and all(isinstance(name, str) for name in names)
