"""Gives a tensor that refuses writes a history that accepts them, and keeps its memory.

Autograd refuses a write to a leaf, to a piece of a split, and to what a hook or a custom Function
passed through. The write must still happen in place, so that every alias sees it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.utils.weak import WeakIdKeyDictionary

from ...compat import torch_private as private
from ...effects.calls import Op
from ...effects.tensors import leaf_refusal, refusal, root_of, special_view, storage_of
from ...ir.causes import Cause
from ...ir.site import Spot, spot
from ..graph.ops import copy_to_write


@dataclass
class _Views:
    """The special views of one storage."""

    passed: list[weakref.ref[Tensor]] = field(default_factory=list)
    passed_in_bulk: bool = False
    """A Function with several outputs marks them just as a split marks its pieces."""
    is_split: bool = False
    is_written: bool = False
    unreported_write: tuple[Any, Spot] | None = None
    """A write that autograd accepts, but that has left the pieces of a split behind."""

    def live(self) -> list[Tensor]:
        views = (reference() for reference in self.passed)
        return [view for view in views if view is not None and special_view(view)]


class _Alias(torch.autograd.Function):
    """The leaf's own memory, under a tensor that is no leaf and no view."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


_alias = _Alias.apply  # Bound now, so that no interception sees it.


class ViewRebasing:
    """Knows the tensors that refuse writes, and which tensor now stands for each of them.

    1. A piece of a split stands for a plain view of its source, which may be written.
    2. A passed-through tensor first has its history copied into its base, so that the custom
       backward stays on the gradient's path.
    3. A leaf that the scope made stands for an alias that is no leaf.
    4. A caller's leaf, and memory that a hook was shown, must keep their values. All later ops
       get a copy, and views of that copy.
    """

    def __init__(self) -> None:
        self.redirecting = self.has_written_split = False
        self.roots: dict[int, tuple[Tensor, Tensor]] = {}
        """Each written leaf or diverted base, and the tensor that is used in its place."""
        self.stale_pieces: list[tuple[Tensor, Any, Spot]] = []
        """Those that were used after a write to their base, with that write's op and place."""
        self.as_shown: list[Tensor] = []
        """The inputs of the running layer, which its forward hooks must see unchanged."""
        self.views: weakref.WeakKeyDictionary[Any, _Views] = weakref.WeakKeyDictionary()
        self.stand_ins = WeakIdKeyDictionary()
        """For a view that autograd has given up on, an ordinary one of the same memory."""
        self.origins = WeakIdKeyDictionary()
        """For a view of a passed-through tensor, that tensor."""

    def note_passed(self, view: Tensor) -> None:
        views = self.views.setdefault(_memory_of(view), _Views())
        views.passed = [
            *(earlier for earlier in views.passed if earlier() is not None),
            weakref.ref(view),
        ]
        views.passed_in_bulk |= special_view(view) is Cause.SPLIT_OUTPUT
        self.origins.pop(view, None)  # It is no mere view of another: it has a backward of its own.
        self.redirecting = True  # From here on, views of it must be noted.

    def note_views(self, source: Tensor, results: Iterable[Tensor]) -> None:
        views = self.views.get(_memory_of(source)) if special_view(source) else None
        if views is not None:
            origin = (
                source if any(source is view for view in views.live()) else self.origins.get(source)
            )
            for result in results if origin is not None else ():
                if result is not source and root_of(result) is root_of(source):
                    self.origins[result] = origin

    def note_split(self, source: Tensor) -> None:
        self.views.setdefault(_memory_of(source), _Views()).is_split = True

    def note_write(self, target: Tensor, function: Op, is_refused: bool) -> list[Tensor]:
        """Returns the passed-through views that this write would make stale."""
        views = self.views.get(_memory_of(target)) if self.views else None
        if views is None:
            return []
        if views.is_split and (is_refused or not views.is_written):
            views.unreported_write = None if is_refused else (function, spot())
        views.is_written = True
        self.has_written_split |= views.is_split
        self.redirecting |= views.is_split
        return [view for view in views.live() if view not in self.stand_ins]

    def is_ordinary_write(self, targets: list[Tensor]) -> bool:
        """Whether PyTorch cannot refuse this write, and it leaves no special view behind."""
        may_record, views = torch.is_grad_enabled(), self.views or ()
        for target in targets if may_record or views else ():
            if may_record and refusal(target):
                return False
            if views and _memory_of(target) in views:
                return False
        return True

    def cause_of(self, target: Tensor) -> Cause | None:
        views = self.views.get(_memory_of(target), _Views())
        if special_view(target) is Cause.NO_GRAD_VIEW:
            return Cause.NO_GRAD_VIEW
        is_passed = views.passed_in_bulk and special_view(target)
        return leaf_refusal(target) or (Cause.PASSED_THROUGH if is_passed else special_view(target))

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor to use for `tensor`, after the writes that have been mended."""
        root = root_of(tensor)
        if id(root) in self.roots:
            if any(tensor is shown for shown in self.as_shown):
                return tensor
            copy = self.roots[id(root)][1]
            # The copy may have been shown to a hook in its turn.
            return self.current(copy if tensor is root else self._stand_in(tensor, copy))
        if root is not tensor and (tensor in self.stand_ins or self._is_stale(tensor)):
            views = self.views.get(_memory_of(tensor))
            if views is not None and views.unreported_write and tensor.requires_grad:
                self.stale_pieces.append((tensor, *views.unreported_write))
                views.unreported_write = None
            return self._stand_in(tensor, root)
        return tensor

    def make_writable(
        self, target: Tensor, in_place: bool, copy_into: Callable[[Tensor, Tensor], object]
    ) -> None:
        """Lets `current(target)` accept a write. With `in_place`, that lands in the same memory."""
        views = self.views.get(_memory_of(target), _Views())
        view, is_leaf = special_view(target), leaf_refusal(target) is not None
        is_piece = view is Cause.SPLIT_OUTPUT and views.is_split and not views.passed_in_bulk
        # The history of each has a custom backward, which must stay on the gradient's path.
        through = _ancestors_among(views.live(), target, self.origins.get(target)) if view else []
        through += [target] if view and not is_piece and target not in self.origins else []
        clones = [tensor.clone() for tensor in through]
        has_new_root = is_leaf or not in_place
        if has_new_root:
            root = root_of(target)
            self.roots[id(root)] = root, _alias(root) if in_place else copy_to_write(root)
            self.redirecting = True
            for view_of_root in [v for v in self.stand_ins if root_of(v) is root]:
                self.stand_ins[view_of_root] = None
        for tensor in through:
            if tensor.output_nr == 0 and not has_new_root:
                private.set_view_origin(tensor, private.ViewOrigin.DEFAULT)
            else:
                self.stand_ins[tensor], self.redirecting = None, True
        for tensor, history in zip(through, clones):
            copy_into(self.current(tensor), history)

    def release(self, leaves_too: bool) -> None:
        """Lets the diverted tensors stand for themselves again.

        What a hook has kept is the user's once the model returns, and after backward an optimizer
        may step a leaf itself.
        """
        ended = {key for key, (root, _) in self.roots.items() if leaves_too or not root.is_leaf}
        for view in [view for view in self.stand_ins if id(root_of(view)) in ended]:
            del self.stand_ins[view]
        self.roots = {key: pair for key, pair in self.roots.items() if key not in ended}
        busy = (v.passed or (v.is_split and v.is_written) for v in self.views.values())
        self.redirecting = bool(self.stand_ins or self.roots) or any(busy)

    def _is_stale(self, tensor: Tensor) -> bool:
        """Whether a write has left this view behind, with no custom backward that could be lost."""
        view = special_view(tensor)
        if view and (origin := self.origins.get(tensor)) is not None:
            return origin in self.stand_ins or not special_view(origin)
        views = self.views.get(_memory_of(tensor)) if view is Cause.SPLIT_OUTPUT else None
        return (
            views is not None and views.is_split and views.is_written and not views.passed_in_bulk
        )

    def _stand_in(self, view: Tensor, root: Tensor) -> Tensor:
        if self.stand_ins.get(view) is None:
            with torch.enable_grad():
                self.stand_ins[view] = _with_tangent_of(view, _same_view(view, root_of(view), root))
        return self.stand_ins[view]


def _ancestors_among(views: list[Tensor], target: Tensor, origin: Tensor | None) -> list[Tensor]:
    """Those of `views` that `target` was taken from. It is known to be a view of `origin`."""
    end = root_of(target).grad_fn
    ancestors, pending = set(), [target.grad_fn] if views else []
    # Each thread numbers its nodes from zero, so the walk ends at a view that another has taken.
    pending += [] if origin is None else [history_of(origin)]
    while pending:
        node = pending.pop()
        is_newer = node is not None and (
            end is None or private.node_number(node) > private.node_number(end)
        )
        if is_newer and node not in ancestors:
            ancestors.add(node)
            pending += [parent for parent, _ in node.next_functions]  # type: ignore[union-attr]
    return [view for view in views if view is not target and history_of(view) in ancestors]


def history_of(view: Tensor) -> Any:
    try:
        return view.grad_fn
    except RuntimeError:  # An earlier write has made it stale.
        return None


def _same_view(view: Tensor, root: Tensor, new_root: Tensor) -> Tensor:
    """The part of `new_root` that `view` is of `root`, as a view that may be written."""
    if view.is_complex() and view.is_conj() != root.is_conj():
        return _same_view(view.detach().conj(), root, new_root).conj()
    if view.is_neg() != root.is_neg():
        return private.negated_view(_same_view(private.negated_view(view.detach()), root, new_root))
    if root.is_complex() and not view.is_complex():
        root, new_root = torch.view_as_real(root), torch.view_as_real(new_root)
    elif view.is_complex() and not root.is_complex():
        return torch.view_as_complex(_same_view(torch.view_as_real(view.detach()), root, new_root))
    offset = view.storage_offset() - root.storage_offset() + new_root.storage_offset()
    return new_root.as_strided(view.shape, view.stride(), offset)


def _with_tangent_of(view: Tensor, stand_in: Tensor) -> Tensor:
    """A dual tensor is a view of one that has no tangent."""
    if not private.in_forward_mode() or unpack_dual(stand_in).tangent is not None:
        return stand_in
    with torch.no_grad():  # A stale view may not be recorded.
        tangent = unpack_dual(view).tangent
    if tangent is None:
        return stand_in
    return make_dual(stand_in, _same_view(tangent, root_of(tangent), root_of(tangent)))


def _memory_of(tensor: Tensor) -> Any:
    storage = storage_of(tensor)
    return ViewRebasing if storage is None else storage  # Any weak key serves for those with none.
