"""Access to one model from several threads.

A fit replaces the model's ``__dict__`` in one assignment, and leaves the old dictionary unchanged.
A reader that keeps the dictionary it started with therefore needs no lock.
"""

import os
import weakref
from collections.abc import Callable
from functools import wraps
from threading import RLock
from typing import Any

# Outside the models, so that they can be pickled and copied. The key is the model's id.
_update_locks: dict[int, tuple[RLock, weakref.ref[Any]]] = {}

_registry_lock = RLock()

if hasattr(os, "register_at_fork"):  # the threads that hold locks do not exist in the child
    os.register_at_fork(after_in_child=_update_locks.clear)
    os.register_at_fork(
        before=_registry_lock.acquire,
        after_in_parent=_registry_lock.release,
        after_in_child=_registry_lock.release,
    )


def _get_update_lock(model: Any) -> RLock:
    """The lock that serializes changes to this model's fitted state."""
    key = id(model)
    if key not in _update_locks:
        entry = RLock(), weakref.ref(model, lambda _: _update_locks.pop(key, None))
        with _registry_lock:
            _update_locks.setdefault(key, entry)
    return _update_locks[key][0]


def replace_state(model: Any, state: dict[str, Any]) -> None:
    """Assign ``model.__dict__``, once any ``partial_fit`` in another thread has finished."""
    with _registry_lock:  # a model's own lock is created only by partial_fit: it slows a small fit
        if id(model) not in _update_locks:
            model.__dict__ = state
            return
    with _get_update_lock(model):
        model.__dict__ = state


def hold_update_lock[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method that computes the new fitted state from the old: ``partial_fit``."""

    @wraps(method)
    def call_with_lock(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _get_update_lock(self):
            return method(self, *args, **kwargs)

    return call_with_lock  # type: ignore[return-value]


def create_snapshot[Model](model: Model) -> Model:
    """An object that shares the model's current ``__dict__``, which no later fit changes.

    A value that it caches stays with the fit that it was computed from.
    """
    snapshot = object.__new__(type(model))
    snapshot.__dict__ = model.__dict__
    return snapshot


def use_snapshot[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method that reads the fitted state, so that a concurrent fit cannot affect it."""

    @wraps(method)
    def call_on_snapshot(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(create_snapshot(self), *args, **kwargs)

    return call_on_snapshot  # type: ignore[return-value]


def snapshot_transformer_methods[Class: type](cls: Class) -> Class:
    """Decorate a transformer class: cover the methods that scikit-learn provides or wraps."""
    for name in ("transform", "inverse_transform", "get_support", "get_feature_names_out"):
        if hasattr(cls, name):
            setattr(cls, name, use_snapshot(getattr(cls, name)))
    return cls
