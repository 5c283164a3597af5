"""Writes the ONNX models that the tests call into the folder given as the argument."""

import os
import shutil
import sys
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

MINILM = "Xenova/all-MiniLM-L6-v2"

# Every datatype that both ONNX and NumPy have, by its name in KServe v2.
DATATYPES = {
    "BOOL": TensorProto.BOOL,
    "UINT8": TensorProto.UINT8,
    "UINT16": TensorProto.UINT16,
    "UINT32": TensorProto.UINT32,
    "UINT64": TensorProto.UINT64,
    "INT8": TensorProto.INT8,
    "INT16": TensorProto.INT16,
    "INT32": TensorProto.INT32,
    "INT64": TensorProto.INT64,
    "FP16": TensorProto.FLOAT16,
    "FP32": TensorProto.FLOAT,
    "FP64": TensorProto.DOUBLE,
    "BYTES": TensorProto.STRING,
}


def identity() -> onnx.GraphProto:
    """Gives in_DATATYPE back as out_DATATYPE, for every datatype at once."""

    def tensors(prefix: str) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(prefix + name, kind, ["rows", "width"])
            for name, kind in DATATYPES.items()
        ]

    nodes = [helper.make_node("Identity", [f"in_{n}"], [f"out_{n}"]) for n in DATATYPES]
    return helper.make_graph(nodes, "identity", tensors("in_"), tensors("out_"))


def scale() -> onnx.GraphProto:
    """Has no dimension of rows: it multiplies a matrix by a scalar."""
    return helper.make_graph(
        [helper.make_node("Mul", ["matrix", "factor"], ["product"])],
        "scale",
        [
            helper.make_tensor_value_info("matrix", TensorProto.FLOAT, [2, 3]),
            helper.make_tensor_value_info("factor", TensorProto.FLOAT, []),
        ],
        [helper.make_tensor_value_info("product", TensorProto.FLOAT, [2, 3])],
    )


# In ONNX's text format. Each would give wrong answers, or none, if served naively.
TRAPS = """
quantized (float[rows, 4] x) => (float[rows, 4] y) {
  q, scale, zero = DynamicQuantizeLinear(x)
  y = DequantizeLinear(q, scale, zero)
}

lookup (float[n, 1] nodes, int64[e] edges) => (float[e, 1] y) {
  y = Gather(nodes, edges)
}

cumsum (float[sequence, batch, 1] x) => (float[sequence, batch, 1] y) {
  axis = Constant<value_int = 0>()
  y = CumSum(x, axis)
}

softmax (float[rows, 4] x) => (float[rows, 4] y) {
  y = Softmax<axis = 0>(x)
}

filter (float[rows, 4] x) => (float[kept, 4] y) <int64 first = {0}, float half = {0.5}> {
  column = Gather<axis = 1>(x, first)
  keep = Greater(column, half)
  y = Compress<axis = 0>(x, keep)
}

gain (float[rows, 2] x, float[1] gain = {2.0}) => (float[rows, 2] y) {
  y = Mul(x, gain)
}

zipmap (float[?, 2] x) => (int64[?] label, seq(map(int64, float)) probability) {
  label, scores = ai.onnx.ml.LinearClassifier<
    classlabels_ints = [0, 1], coefficients = [-2.0, 0.5, 2.0, -0.5],
    intercepts = [0.4, -0.4], post_transform = "LOGISTIC">(x)
  probability = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(scores)
}
"""


def traps() -> list[onnx.GraphProto]:
    return [onnx.parser.parse_graph(text) for text in TRAPS.split("\n\n")]


def main(folder: Path) -> None:
    os.umask(0o022)  # Tasks may run as nobody.
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    for graph in identity(), scale(), *traps():
        model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
        onnx.save(model, folder / f"{graph.name}.onnx")
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), folder / "minilm.onnx")
    quantized = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    shutil.copyfile(quantized, folder / "minilm-int8.onnx")
    shutil.copyfile(hf_hub_download(MINILM, "tokenizer.json"), folder / "minilm.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
