"""Models as JSON and arrays, and back. Only the classes that the layouts list are ever built."""

import inspect
import math
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastreg._estimators.base import Estimator
from fastreg._io.frames import wrap_frame
from fastreg._moments.moments import Moments
from fastreg._runtime.types import Array
from fastreg._serialization.fields import NO_DEFAULT, Field, Layout, matches_kind
from fastreg._serialization.labels import LABELS, get_label_tag
from fastreg._serialization.layouts import ESTIMATORS, prepare_attributes
from fastreg._serialization.migrations import migrate_values
from fastreg._serialization.parameters import (
    SPLITTERS,
    NotSaved,
    create_bit_generator,
    create_random_state,
    get_splitter_parameters,
    to_storable,
)
from fastreg._serialization.records import RECORDS

_ESTIMATOR_NAMES = {layout.python_class: name for name, layout in ESTIMATORS.items()}
_RECORD_NAMES = {layout.python_class: name for name, layout in RECORDS.items()}


class UnknownContentError(Exception):
    """A name that a later release may have added."""


def _get_attribute_name(name: str, field: Field, owner: str) -> str:
    return field.attribute or (f"{name}_" if owner in ESTIMATORS else name)


def _validate_fields(owner: str, layout: Layout, values: dict[str, Any]) -> None:
    lengths: dict[str, int] = {}
    for name, field in layout.fields.items():
        if name not in values:
            if "absent" not in field.options:
                raise ValueError(f"{owner} lacks its {name}")
        elif not any(_matches_option(values[name], option, lengths) for option in field.options):
            raise ValueError(f"{owner}'s {name} is not of the kind {field.kind!r}")


def _matches_option(value: Any, option: str, lengths: dict[str, int]) -> bool:
    if option == "estimator":
        return type(value) in _ESTIMATOR_NAMES
    if option == "list of estimator":
        return isinstance(value, list) and all(type(item) in _ESTIMATOR_NAMES for item in value)
    return matches_kind(value, option, lengths, RECORDS)


class Encoder:
    """Creates JSON values, and collects their arrays, each keyed by its path in the model."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._keys: dict[int, str] = {}

    def encode_model(self, model: Any) -> Any:
        if isinstance(model, Moments):
            return self._encode_value(model, "moments")
        if type(model) not in _ESTIMATOR_NAMES:
            hint = " The model comes first: save(model, path)." * isinstance(model, str)
            kind = type(model).__name__
            raise TypeError(f"save takes fastreg's own estimators and Moments, not {kind}.{hint}")
        check_is_fitted(model)
        snapshot = copy(model)  # another thread may refit the model
        return self._encode_estimator(snapshot, "model", is_fitted=True)

    def _encode_estimator(self, model: Any, path: str, is_fitted: bool) -> dict[str, Any]:
        name, parameters = _ESTIMATOR_NAMES[type(model)], model.get_params(deep=False)
        if is_fitted and wrap_frame(parameters.get("centers")) is not None:
            parameters["centers"] = model.centers_
        stored = {
            "estimator": name,
            "parameters": {
                key: self._encode_value(to_storable(key, value), f"{path}.parameters.{key}")
                for key, value in parameters.items()
            },
        }
        if output := getattr(model, "_sklearn_output_config", {}).get("transform"):
            stored["output"] = output
        if isinstance(model, Estimator) and (replaced := model._get_replaced_parameters()):
            stored["fit_parameters"] = self._encode_value(replaced, f"{path}.fit_parameters")
        if is_fitted:
            stored["state"] = self._encode_fields(name, ESTIMATORS[name], model, path)
        return stored

    def _encode_fields(self, owner: str, layout: Layout, source: Any, path: str) -> dict[str, Any]:
        saved_attributes = prepare_attributes(vars(source))
        values = {
            name: saved_attributes[attribute]
            for name, field in layout.fields.items()
            if (attribute := _get_attribute_name(name, field, owner)) in saved_attributes
        }
        _validate_fields(owner, layout, values)  # so that no file is written that load would reject
        return {
            name: self._encode_field(value, layout.fields[name], f"{path}.{name}")
            for name, value in values.items()
        }

    def _encode_field(self, value: Any, field: Field, path: str) -> Any:
        if field.kind == "estimator":
            return self._encode_estimator(value, path, is_fitted=True)
        if "list of estimator" in field.options:
            return [self._encode_estimator(x, f"{path}.{i}", True) for i, x in enumerate(value)]
        return self._encode_value(list(value) if isinstance(value, tuple) else value, path)

    def _encode_value(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
            value = float(value) if value.dtype.kind == "f" else value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [self._encode_value(item, f"{path}.{i}") for i, item in enumerate(value)]
        if name := _RECORD_NAMES.get(type(value)):
            return {"record": name, "fields": self._encode_fields(name, RECORDS[name], value, path)}
        if type(value) in _ESTIMATOR_NAMES:
            return self._encode_estimator(value, path, is_fitted=False)
        if isinstance(value, Mapping):
            items = enumerate(value.items())
            return {"dict": [self._encode_item(*item, f"{path}.{i}") for i, item in items]}
        if hasattr(value, "__array__") and not isinstance(value, np.generic):
            return self._encode_array(np.asarray(value), path)
        tag, parts = self._decompose_value(value, path)
        return {tag: self._encode_value(parts, path)}

    def _encode_item(self, key: Any, value: Any, path: str) -> list[Any]:
        # Candidates' settings are parameters too. A grid, whose entries are lists, is done already.
        if isinstance(key, str) and ".parameters." not in path:
            value = to_storable(key, value)
        return [self._encode_value(key, path), self._encode_value(value, path)]

    def _encode_array(self, array: Array, path: str) -> dict[str, Any]:
        if array.dtype.kind not in "biufUSmM":
            return {"objects": self._encode_value([array.shape, list(array.ravel())], path)}
        key = self._keys.setdefault(id(array), path)
        self.arrays[key] = array
        return {"array": key}

    def _decompose_value(self, value: Any, path: str) -> tuple[str, Any]:
        if isinstance(value, tuple):
            return "tuple", list(value)
        if isinstance(value, range):
            return "range", [value.start, value.stop, value.step]
        if isinstance(value, NotSaved):
            return "not_saved", value.description
        if isinstance(value, np.random.RandomState):
            return "random_state", value.get_state(legacy=False)
        if isinstance(value, np.random.Generator):
            return "generator", value.bit_generator.state
        if type(value) in SPLITTERS.values():
            return "splitter", [type(value).__name__, get_splitter_parameters(value)]
        if tag := get_label_tag(value):
            return tag, LABELS[tag].decompose(value)
        raise TypeError(
            f"{path} is a {type(value).__name__}, which save cannot store: a file holds data and "
            "fastreg's own classes only."
        )


def _create_object_array(shape: tuple[int, ...], items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _get_known_entry(table: Mapping[str, Any], name: str, kind: str) -> Any:
    if name not in table:
        raise UnknownContentError(f"the {kind} {name!r}")
    return table[name]


def _unpack_arguments(function: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda parts: function(*parts)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "range": _unpack_arguments(range),
    "objects": _unpack_arguments(_create_object_array),
    "not_saved": NotSaved,
    "random_state": create_random_state,
    "generator": lambda state: np.random.Generator(create_bit_generator(state)),
    "splitter": lambda parts: _get_known_entry(SPLITTERS, parts[0], "splitter")(**parts[1]),
    **{tag: _unpack_arguments(label.build) for tag, label in LABELS.items()},
}


class Decoder:
    def __init__(self, arrays: dict[str, Array], file_version: int) -> None:
        self.arrays = arrays
        self.file_version = file_version

    def decode_model(self, stored: Any) -> Any:
        model = self._decode_value(stored)
        if type(model) is not Moments and "state" not in stored:
            raise ValueError("it holds no fitted model")
        return model

    def _decode_value(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return [self._decode_value(item) for item in stored]
        if not isinstance(stored, dict):
            return stored
        if "estimator" in stored:
            return self._decode_estimator(stored)
        if "record" in stored:
            layout = _get_known_entry(RECORDS, stored["record"], "record")
            attributes = self._decode_attributes(stored["record"], layout, stored["fields"])
            return (layout.build or layout.python_class)(**attributes)
        ((tag, content),) = stored.items()
        if tag == "array":
            return self.arrays[content]
        return _get_known_entry(_BUILDERS, tag, "kind of value")(self._decode_value(content))

    def _decode_estimator(self, stored: dict[str, Any]) -> Any:
        name = stored["estimator"]
        layout = _get_known_entry(ESTIMATORS, name, "estimator")
        accepted = inspect.signature(layout.python_class).parameters
        parameters = self._decode_values(f"{name}.parameters", stored["parameters"])
        for key in parameters:
            _get_known_entry(accepted, key, f"{name} parameter")
        model = layout.python_class(**parameters)
        if "output" in stored:
            model.set_output(transform=stored["output"])
        if "state" not in stored:
            return model
        fitted = self._decode_attributes(name, layout, stored["state"])
        if isinstance(model, Estimator):
            if "fit_parameters" in stored:
                fitted["_fit_parameters"] = parameters | self._decode_value(
                    stored["fit_parameters"]
                )
            return model._set_fitted(fitted.pop("_schema"), fitted.pop("n_dropped_"), fitted)
        vars(model).update(fitted)
        return model

    def _decode_values(self, name: str, stored: dict[str, Any]) -> dict[str, Any]:
        values = {key: self._decode_value(item) for key, item in stored.items()}
        return migrate_values(name, values, self.file_version)

    def _decode_attributes(
        self, owner: str, layout: Layout, stored: dict[str, Any]
    ) -> dict[str, Any]:
        values = self._decode_values(owner, stored)
        for name, value in values.items():
            field = _get_known_entry(layout.fields, name, f"{owner} field")
            if isinstance(value, list) and "tuple of" in field.kind:
                values[name] = tuple(value)
        for name, field in layout.fields.items():
            if name not in values and field.default is not NO_DEFAULT:
                values[name] = field.default(values) if callable(field.default) else field.default
        _validate_fields(owner, layout, values)
        attributes = {}
        for name, value in values.items():
            field = layout.fields[name]
            attributes[_get_attribute_name(name, field, owner)] = (
                field.convert(value) if field.convert else value
            )
        return attributes
