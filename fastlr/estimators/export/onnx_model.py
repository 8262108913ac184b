"""A fitted model as an ONNX graph in float64."""

import itertools
from typing import Any

import numpy as np

from fastlr.data import Schema
from fastlr.data.schema import mark_column
from fastlr.errors import InputError
from fastlr.estimators.export.common import (
    MarginTerms,
    compute_diagonal_shifts,
    drop_unknown_levels,
    explain_missing_library,
    format_levels,
    get_link,
    has_numeric_levels,
    require_exportable,
    require_probabilities,
)
from fastlr.estimators.model import FittedModel
from fastlr.interfaces import MAX_COUPLED_MARGIN, MIN_COUPLING_PIVOT_RATIO

with explain_missing_library():
    from onnx import ModelProto, TensorProto, checker, helper, numpy_helper

MISSING_TEXT = "<missing>"  # string tensors have no null
_OUTPUT_NAMES = ("label", "probabilities")
_OPSETS = {"": 19, "ai.onnx.ml": 4}  # the first in which LabelEncoder takes float64


class _Graph:
    """The inputs, constants and nodes so far. A value is identified by its name."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.constants: list[Any] = []
        self.nodes: list[Any] = []
        self._names = {"", *_OUTPUT_NAMES}

    def _reserve_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def add_input(self, name: str, element_type: int, *row_shape: int) -> str:
        name = self._reserve_name(name)
        self.inputs.append(helper.make_tensor_value_info(name, element_type, ["rows", *row_shape]))
        return name

    def _add_constant(self, value: Any) -> str:
        name = self._reserve_name(f"constant_{len(self.constants)}")
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def apply(self, operator: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """Add a node. Its `operands` are names, or else constants."""
        names = [each if isinstance(each, str) else self._add_constant(each) for each in operands]
        output = output or self._reserve_name(f"{operator}_{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output


def convert_to_onnx(model: FittedModel) -> ModelProto:
    """Return a graph with the outputs ``label`` and ``probabilities``."""
    require_exportable(model, "ONNX")
    require_probabilities(model, "ONNX")
    model = drop_unknown_levels(model)
    terms = MarginTerms.from_model(model)
    arrays = [terms.slopes, terms.missing_terms, *terms.level_terms.values()]
    if sum(array.nbytes for array in arrays if array is not None) > checker.MAXIMUM_PROTOBUF:
        raise InputError("Cannot export to ONNX: the coefficients exceed its limit of 2 GB.")
    graph = _Graph()
    margins = _add_margins(graph, model.schema, terms, model.handle_unknown)
    outputs = _add_outputs(graph, model, margins)
    opsets = list(itertools.starmap(helper.make_opsetid, _OPSETS.items()))
    return helper.make_model(
        helper.make_graph(graph.nodes, "fastlr", graph.inputs, outputs, graph.constants),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="fastlr",
    )


def _add_column_inputs(graph: _Graph, schema: Schema) -> tuple[dict[int, str], str]:
    """Return the categorical inputs by feature, and all numbers as (row, numeric feature)."""
    first_elements = {schema.find_list_features(name).start: name for name in schema.list_lengths}
    categories = {}
    numbers = []
    feature = 0
    while feature < schema.n_features:
        name = schema.get_feature_name(feature)
        width = 1
        if feature in schema.levels:
            is_numeric = has_numeric_levels(schema.levels[feature])
            element_type = TensorProto.DOUBLE if is_numeric else TensorProto.STRING
            categories[feature] = graph.add_input(name, element_type)
        elif feature in first_elements:
            name = first_elements[feature]
            width = schema.list_lengths[name]
            numbers.append((graph.add_input(name, TensorProto.DOUBLE, width), width))
        else:
            numbers.append((graph.add_input(name, TensorProto.DOUBLE), width))
        feature += width
    blocks = [graph.apply("Reshape", name, [0, width]) for name, width in numbers]
    return categories, graph.apply("Concat", *blocks, axis=1) if blocks else ""


def _add_margins(graph: _Graph, schema: Schema, terms: MarginTerms, handle_unknown: str) -> str:
    """Return shape (row, output). A row that fastlr would reject has NaN or infinity."""
    if schema.names is None and not schema.levels:
        categories: dict[int, str] = {}
        numbers = graph.add_input("X", TensorProto.DOUBLE, schema.n_features)
    else:
        categories, numbers = _add_column_inputs(graph, schema)
    summands = []
    if len(terms.numeric_features):
        if len(terms.numeric_features) < len(schema.numeric_features):
            indices = np.searchsorted(schema.numeric_features, terms.numeric_features)
            numbers = graph.apply("Gather", numbers, indices, axis=1)
        if terms.missing_terms is not None:
            is_missing = graph.apply("IsNaN", numbers)
            numbers = graph.apply("Where", is_missing, 0.0, numbers)
            indicators = graph.apply("Cast", is_missing, to=TensorProto.DOUBLE)
            summands.append(graph.apply("MatMul", indicators, terms.missing_terms))
        summands.append(graph.apply("MatMul", numbers, terms.slopes))
    unknown_term = 0.0 if handle_unknown == "ignore" else np.nan
    for feature, level_terms in terms.level_terms.items():
        table = np.insert(level_terms, len(level_terms), unknown_term, axis=0)
        codes = _add_level_codes(graph, schema, feature, categories[feature])
        summands.append(graph.apply("Gather", table, codes, axis=0))
    return graph.apply("Sum", *summands, terms.intercepts)


def _add_level_codes(graph: _Graph, schema: Schema, feature: int, values: str) -> str:
    """Return the index of each row's level, or the level count for an unknown one."""
    levels = schema.levels[feature]
    values = graph.apply("Reshape", values, [-1])
    if has_numeric_levels(levels):
        missing_key = np.finfo(np.float64).max  # not all runtimes match NaN as a key
        values = graph.apply("Where", graph.apply("IsNaN", values), missing_key, values)
        numbers = np.array([missing_key if level is None else level for level in levels], float)
        keys: dict[str, Any] = {"keys_tensor": numpy_helper.from_array(numbers)}
    else:
        texts = format_levels(schema, feature)
        if MISSING_TEXT in texts:
            raise InputError(
                t"Cannot export to ONNX: column {mark_column(schema.names, feature)} has the level "
                t"{MISSING_TEXT!r}, which is how that format passes a missing text. Rename it."
            )
        keys = {"keys_strings": [MISSING_TEXT if text is None else text for text in texts]}
    return graph.apply(
        "LabelEncoder",
        values,
        domain="ai.onnx.ml",
        values_int64s=range(len(levels)),
        default_int64=len(levels),
        **keys,
    )


def _add_outputs(graph: _Graph, model: FittedModel, margins: str) -> list[Any]:
    """Add the outputs, and return their descriptions."""
    magnitudes = graph.apply("ReduceSum", graph.apply("Abs", margins), [1])
    is_valid = graph.apply("Less", magnitudes, np.inf)
    margins = graph.apply("Where", is_valid, margins, 0.0)
    probabilities, indices = _add_link(graph, model, margins)
    graph.apply("Where", is_valid, probabilities, np.nan, output="probabilities")
    labels = _list_labels(np.arange(2) if model.is_multilabel else model.classes)
    indices = graph.apply("Where", is_valid, indices, len(labels) - 1)
    shape: list[str | int] = ["rows", len(model.classes)]
    label_shape = shape
    if not model.is_multilabel:
        indices = graph.apply("Reshape", indices, [-1])
        label_shape = shape[:1]
    graph.apply("Gather", labels, indices, output="label")
    label_type = helper.np_dtype_to_tensor_dtype(labels.dtype)
    return [
        helper.make_tensor_value_info("label", label_type, label_shape),
        helper.make_tensor_value_info("probabilities", TensorProto.DOUBLE, shape),
    ]


def _add_link(graph: _Graph, model: FittedModel, margins: str) -> tuple[str, str]:
    """Return the probabilities, and the predicted indices of shape (row, 1) or (row, label)."""
    link = get_link(model)
    if link == "multilabel":
        indices = graph.apply("Cast", graph.apply("Greater", margins, 0.0), to=TensorProto.INT64)
        return graph.apply("Exp", _add_log_sigmoid(graph, margins)), indices
    if link == "ovo":
        weights = _add_coupling(graph, margins, compute_diagonal_shifts(model))
        probabilities = graph.apply("Div", weights, graph.apply("ReduceSum", weights, [1]))
        return probabilities, graph.apply("ArgMax", weights, axis=1)
    logits = _add_log_sigmoid(graph, margins) if link == "ovr" else margins
    return graph.apply("Softmax", logits, axis=1), graph.apply("ArgMax", margins, axis=1)


def _list_labels(classes: np.ndarray) -> np.ndarray:
    """Return the classes as int64, float64 or text, followed by the label of an invalid row."""
    if classes.dtype.kind == "f":
        return np.append(classes.astype(np.float64), np.nan)
    limits = np.iinfo(np.int64)
    labels = classes.tolist()
    is_temporal = classes.dtype.kind in "Mm"
    if not is_temporal and all(isinstance(k, int) and abs(k) <= limits.max for k in labels):
        return np.array([*labels, limits.min], np.int64)
    return np.array([*map(str, classes), MISSING_TEXT], object)


def _add_log_sigmoid(graph: _Graph, margins: str) -> str:
    """Return ``min(z, 0) - log(1 + exp(-|z|))``, which cannot overflow."""
    tails = graph.apply("Exp", graph.apply("Neg", graph.apply("Abs", margins)))
    logarithms = graph.apply("Log", graph.apply("Add", tails, 1.0))
    return graph.apply("Sub", graph.apply("Min", margins, 0.0), logarithms)


def _add_coupling(graph: _Graph, margins: str, diagonal_shifts: np.ndarray) -> str:
    """Return unnormalised probabilities: ``solve(Q, ones)``, with Q as in `backends.cpu.pairs`.

    ONNX has no linear solver, so Gauss-Jordan elimination is unrolled over the classes.
    """
    class_count = len(diagonal_shifts)
    identity = np.eye(class_count)
    pairs = np.zeros((class_count, class_count), np.int64)
    pairs[np.triu_indices(class_count, 1)] = np.arange(class_count * (class_count - 1) // 2)
    signs = np.sign(np.arange(class_count) - np.arange(class_count)[:, None]).astype(np.float64)

    margins = graph.apply("Clip", margins, -MAX_COUPLED_MARGIN, MAX_COUPLED_MARGIN)
    margins = graph.apply("Mul", graph.apply("Gather", margins, pairs + pairs.T, axis=1), signs)
    # Entry (row, k, l) is the probability that class l wins against k.
    losses = graph.apply("Exp", _add_log_sigmoid(graph, margins))
    losses = graph.apply("Mul", losses, 1 - identity)
    diagonal = graph.apply("ReduceSumSquare", losses, [2])
    diagonal = graph.apply("Add", diagonal, diagonal_shifts[:, None])
    products = graph.apply("Mul", losses, graph.apply("Transpose", losses, perm=[0, 2, 1]))
    matrix = graph.apply("Sub", graph.apply("Mul", diagonal, identity), products)
    matrix = graph.apply("Pad", matrix, [0, 0, 0, 0, 0, 1], 1.0)  # the right-hand side
    min_pivots = graph.apply("Mul", diagonal, MIN_COUPLING_PIVOT_RATIO)
    for k in range(class_count):
        column = graph.apply("Gather", matrix, [k], axis=2)
        pivot = graph.apply("Gather", graph.apply("Max", column, min_pivots), [k], axis=1)
        row = graph.apply("Div", graph.apply("Gather", matrix, [k], axis=1), pivot)
        eliminated = graph.apply("Sub", matrix, graph.apply("Mul", column, row))
        matrix = graph.apply("Where", identity[:, [k]] == 1, row, eliminated)
    return graph.apply("Gather", matrix, class_count, axis=2)
