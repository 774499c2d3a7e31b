/* What tinsmith.nn.onnx calls. */
#include "../binding.h"
#include "tinsmith/models/onnx.h"

/** The name, dtype and shape of an input or an output. An axis is its size, or else its name, or None.
 *  @python _core.onnx_port({call}, model, position, is_output) */
PyObject *py_onnx_port(py_call *call, tin_onnx *model, int position, bool is_output);
