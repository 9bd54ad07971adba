"""DeepLIFT's multipliers for whatever torch functions a model calls.

A pass on the baseline records every call that is not known to be affine. In the pass on the input, each of those gets
a backward rule under which Σ multiplier · Δoperand = Δresult, so the attributions sum to the change in the output:

- an elementwise function of one tensor, however many calls spell it, gets its chord (the rescale rule);
- a maximum or minimum credits a rise to the input's winner and a fall to the baseline's, as Captum's max-pool does;
- any other call gets its mean slope on the line between its two sets of operands, which generalises the chord.
"""

import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.core.models.model import MODEL_ERRORS
from nullsight.explainers.calculus import gauss_legendre
from nullsight.families.networks.passes.dispatch import (
    Rewriting,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
    unwatched,
    writes,
)
from nullsight.families.networks.passes.functions import call_name

# These three patterns only save time: a call that they leave out gets its mean slope, which is then its gradient.
_AFFINE = re.compile(
    r"linear|conv.*|batch_norm|dropout.*|.*avg_pool.*|mean|sum|pad|interpolate|cat|stack|split.*|chunk|unbind|roll|flip"
    r"|view.*|reshape|(un)?flatten|(un)?squeeze|permute|transpose|t|expand.*|repeat|contiguous|clone|copy|detach|slice"
    r"|select|gather|index(_select|_add|_copy)?|scatter(_add)?|__[gs]et(item)?_|size|dim|__len_|new_.*|.*_like"
)
_PRODUCT = re.compile(r"mul|__[ri]?mul_|(__r?)?matmul_?|b?mm|addmm")
_SUM = re.compile(r"add|sub|neg|__[ri]?(add|sub)_")
_EXTREME = re.compile(r"(\w+_)?a?(max|min)(imum|_pool.*)?")
# Below this run, a chord is rounding noise, and the slope stands in for it.
_TINY = 1e-10

Function = Callable[..., Any]
# From the gradients of a call's results to those of its operands.
Backward = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]


class Unpaired(Exception):
    """The two passes made different calls, or calls on shapes that do not match."""


@dataclass(frozen=True)
class RecordedCall:
    """One call of the baseline's pass. `root` is the tensor that an `elementwise` call is a function of."""

    name: str
    elementwise: bool
    overwritten: int | None
    operands: Sequence[Tensor]
    root: Tensor | None
    results: Sequence[Tensor]


class Rescale(Rewriting):
    """Records the baseline's pass in `steps` or, given those, applies the rules, with `nodes` for each mean slope."""

    def __init__(self, steps: Sequence[RecordedCall] | None = None, nodes: int = 1) -> None:
        super().__init__()
        self.recording, self.steps, self.nodes = steps is None, deque(steps or ()), nodes
        # Whether more nodes would give other multipliers.
        self.approximate = False
        # For each result of elementwise calls on one tensor: itself, that tensor, and how often each had been written.
        self._roots: dict[int, tuple[Tensor, Tensor, tuple[int, int]]] = {}

    def rewrite(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call_name(func)
        if _is_affine(name) or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        leaves, rebuild = _arguments(args, kwargs)
        places = [place for place, leaf in enumerate(leaves) if self._varies(leaf)]
        if not places:
            return func(*args, **kwargs)
        operands = [leaves[place] for place in places]
        roots = {id(root): root for root in map(self._root, operands)}
        root = roots.popitem()[1] if len(roots) == 1 else None

        def call(*values: Tensor, copied: Sequence[int | None] = ()) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(places, values, strict=True))
            positional, named = rebuild([leaf.clone() if place in copied else leaf for place, leaf in given.items()])
            return func(*positional, **named)

        scaled = len(places) == 1 and (_PRODUCT.fullmatch(name) or (name == "div" and places == [0]))
        if (scaled or _SUM.fullmatch(name)) and all(operand.requires_grad for operand in operands):
            result, elementwise = call(*operands), _tagged_elementwise(name)
        else:
            # A lone operand with a gradient needs no detour through the tensor that it came from.
            source = operands[0] if len(operands) == 1 and operands[0].requires_grad else root
            handle = self._record if self.recording else self._apply
            result, elementwise = handle(name, call, leaves, operands, source)
        if elementwise and root is not None and result is not root and result.shape == root.shape:
            self._roots[id(result)] = result, root, (writes(result), writes(root))
        return result

    def _varies(self, leaf: Any) -> bool:
        """Whether this may depend on the input. A mask such as `z > 0` does, though it has no gradient."""
        if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
            return False
        return leaf.requires_grad or self._root(leaf) is not leaf

    def _root(self, tensor: Tensor) -> Tensor:
        _, root, written = self._roots.get(id(tensor), (tensor, tensor, None))
        return root if written == (writes(tensor), writes(root)) else tensor

    def _record(
        self, name: str, call: Function, leaves: list[Any], operands: list[Tensor], root: Tensor | None
    ) -> tuple[Any, bool]:
        written = {place: writes(leaf) for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        before = [operand.detach().clone() for operand in operands]
        start = None if root is None else before[0] if root is operands[0] else root.detach().clone()
        result = call(*operands)
        if not isinstance(result, Tensor) and not _floats(result):
            return result, False
        elementwise = (
            root is not None
            and isinstance(result, Tensor)
            and all(operand.shape == result.shape for operand in operands)
            and (_tagged_elementwise(name) or _acts_elementwise(partial(call, copied=written), before))
        )
        overwritten = next((place for place, count in written.items() if writes(leaves[place]) != count), None)
        results = [output.detach().clone() for output in _floats(result)]
        self.steps.append(RecordedCall(name, elementwise, overwritten, before, start, results))
        return result, elementwise

    def _apply(
        self, name: str, call: Function, leaves: list[Any], operands: list[Tensor], root: Tensor | None
    ) -> tuple[Any, bool]:
        if not self.steps or self.steps[0].name != name or len(self.steps[0].operands) != len(operands):
            if _floats(result := call(*operands)):
                raise Unpaired
            return result, False
        step = self.steps.popleft()
        if not step.results:
            return call(*operands), step.elementwise
        try:
            starts = [start.expand_as(operand) for start, operand in zip(step.operands, operands, strict=True)]
        except RuntimeError as error:
            raise Unpaired from error
        function = partial(call, copied=[step.overwritten])
        inputs = operands
        with torch.no_grad():
            result = function(*operands)
            if step.elementwise and root is not None:
                inputs, backward = [root, *operands], _chord(function, operands, root, result, step)
            elif extreme := _EXTREME.fullmatch(name):
                backward = _winners(function, operands, starts, result, step, rising=extreme[2] == "max")
            else:
                # A product's slope is linear along the line, so its midpoint is exact.
                nodes = 1 if _PRODUCT.fullmatch(name) else self.nodes
                self.approximate |= nodes > 1
                backward = _mean_slope(function, operands, starts, nodes)
        ruled = iter(_CustomBackward.apply(_floats(result), backward, *inputs))
        result = (
            next(ruled)
            if _is_float(result)
            else tree_map(lambda part: next(ruled) if _is_float(part) else part, result)
        )
        return (result if step.overwritten is None else leaves[step.overwritten].copy_(result)), step.elementwise


class _CustomBackward(torch.autograd.Function):
    """Gives results that are already computed a backward rule."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], backward: Backward, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = backward
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        gradients = zip(ctx.rule(slopes), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(gradient if needed else None for gradient, needed in gradients)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _floats(result: Any) -> list[Tensor]:
    return list(filter(_is_float, [result] if isinstance(result, Tensor) else tree_leaves(result)))


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Function]:
    """A call's arguments in one list, and a function from such a list back to positional and named ones."""
    flat = [*args, *kwargs.values()]
    # Walking a tree takes longer than a small layer does, and few calls nest their arguments.
    if not any(isinstance(argument, tuple | list) for argument in flat):
        return flat, lambda leaves: (leaves[: len(args)], dict(zip(kwargs, leaves[len(args) :], strict=True)))
    leaves, tree = tree_flatten((args, kwargs))
    return leaves, lambda leaves: tree_unflatten(leaves, tree)


@cache
def _is_affine(name: str) -> bool:
    return bool(_AFFINE.fullmatch(name))


@cache
def _tagged_elementwise(name: str) -> bool:
    """Whether torch says so of every form of this operation that takes tensors. `max` has forms that reduce."""
    packet = getattr(torch.ops.aten, name, None)
    forms = [getattr(packet, form) for form in ("default", "Tensor") if hasattr(packet, form)]
    return any(torch.Tag.pointwise in form.tags for form in forms) and name not in ("max", "min")


@torch.no_grad()
def _acts_elementwise(function: Function, operands: Sequence[Tensor]) -> bool:
    """Whether mixing the elements of two random sets of operands mixes the two results in the same way."""
    generator, like = torch.Generator().manual_seed(0), operands[0]
    draws = 3 * torch.randn(2 * len(operands), *like.shape, generator=generator).to(like.device)
    drawn = [
        (draw > 0 if operand.dtype == torch.bool else draw).to(operand.dtype)
        for draw, operand in zip(draws, [*operands] * 2, strict=True)
    ]
    first, second = drawn[: len(operands)], drawn[len(operands) :]
    with unwatched(), suppress(*MODEL_ERRORS):
        one, other = function(*first), function(*second)
        # Each bit of an element's position is one mask, so that any two elements are parted by some mask.
        position = torch.arange(like.numel(), device=like.device).view(like.shape)
        masks = (position >> bit & 1 == 1 for bit in range((like.numel() - 1).bit_length()))
        return all(
            torch.allclose(
                function(*map(partial(torch.where, mask), first, second, strict=True)),
                torch.where(mask, one, other),
                equal_nan=True,
            )
            for mask in masks
        )
    return False


def _vjp(function: Function, at: Sequence[Tensor], slopes: Sequence[Tensor]) -> Sequence[Tensor]:
    """The ordinary gradient of each operand, given those of the results."""
    with unwatched(), torch.enable_grad():
        points = [operand.detach().requires_grad_(operand.is_floating_point()) for operand in at]
        total = sum((output * slope).sum() for output, slope in zip(_floats(function(*points)), slopes, strict=True))
        if not (isinstance(total, Tensor) and total.requires_grad):
            return [torch.zeros_like(operand) for operand in at]
        gradients = iter(torch.autograd.grad(total, _floats(points), materialize_grads=True))
    return [next(gradients) if operand.is_floating_point() else torch.zeros_like(operand) for operand in at]


def _chord(
    function: Function, operands: Sequence[Tensor], root: Tensor, result: Tensor, step: RecordedCall
) -> Backward:
    """The gradients of the root and then of the operands, which get the slope where the root has not moved."""
    assert step.root is not None
    run = root - step.root
    chord = (result - step.results[0]).div_(run)
    if not run.numel() or run.abs_().min() >= _TINY:
        return lambda slopes: [slopes[0] * chord, *[None] * len(operands)]
    flat = run < _TINY
    factors = [chord.masked_fill_(flat, 0), *_vjp(function, operands, [flat])]
    if root is operands[0] and len(operands) == 1:
        chord.add_(factors[1].nan_to_num_(0))
        return lambda slopes: [slopes[0] * chord, None]
    return lambda slopes: [slopes[0] * factor.nan_to_num(0) for factor in factors]


def _run(end: Tensor, start: Tensor) -> Tensor:
    """end − start, and 0 where both are the same infinity, as padding and attention masks are."""
    return (end - start).nan_to_num_(0)


def _winners(
    function: Function,
    operands: Sequence[Tensor],
    starts: Sequence[Tensor],
    result: Any,
    step: RecordedCall,
    *,
    rising: bool,
) -> Backward:
    ends = [operand.clone() for operand in operands]
    change = _run(_floats(result)[0], step.results[0])
    ahead = change.clamp(min=0) if rising else change.clamp(max=0)

    def backward(slopes: Sequence[Tensor]) -> list[Tensor]:
        (slope,) = slopes
        own = _vjp(function, ends, [slope * ahead])
        other = _vjp(function, [start.contiguous() for start in starts], [slope * (change - ahead)])
        plain, runs = _vjp(function, ends, slopes), map(_run, ends, starts, strict=True)
        parts = zip(own, other, plain, runs, strict=True)
        return [a.add_(b).div_(run).where(run.abs_() >= _TINY, flat) for a, b, flat, run in parts]

    return backward


def _mean_slope(function: Function, operands: Sequence[Tensor], starts: Sequence[Tensor], nodes: int) -> Backward:
    ends = [operand.clone() for operand in operands]

    def backward(slopes: Sequence[Tensor]) -> list[Tensor]:
        runs = [_run(end, start) if _is_float(end) else None for end, start in zip(ends, starts, strict=True)]
        totals: list[Any] = [0] * len(ends)
        for node, weight in zip(*(tensor.tolist() for tensor in gauss_legendre(nodes)), strict=True):
            at = [end if run is None else end - node * run for end, run in zip(ends, runs, strict=True)]
            gradients = _vjp(function, at, slopes)
            totals = [total + weight * gradient for total, gradient in zip(totals, gradients, strict=True)]
        return totals

    return backward
