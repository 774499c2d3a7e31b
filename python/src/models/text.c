/* Tokenizers' lists and texts as Python objects. */
#include "private_text.h"

static PyObject *as_bytes(py_call *call, const char *text, const size_t *length) {
  return text ? PyBytes_FromStringAndSize(text, (Py_ssize_t)*length) : py_raise(call);
}

PyObject *py_tokenizer_encode(py_call *call, const tin_tokenizer *tokenizer, PyObject *text, int flags) {
  char *bytes;
  Py_ssize_t length;
  if (PyBytes_AsStringAndSize(text, &bytes, &length) < 0) return NULL;
  int count;
  PyThreadState *thread = PyEval_SaveThread();
  const int64_t *tokens = tin_tokenizer_encode(tokenizer, bytes, (size_t)length, flags, &count);
  PyEval_RestoreThread(thread);
  if (!tokens) return py_raise(call);

  PyObject *list = PyList_New(count);
  for (int i = 0; list && i < count; i++) {
    PyObject *token = PyLong_FromLongLong(tokens[i]);
    if (token)
      PyList_SetItem(list, i, token);
    else
      Py_CLEAR(list);
  }
  return list;
}

PyObject *py_tokenizer_decode(py_call *call, const tin_tokenizer *tokenizer, const int64_t *tokens, int count,
                              bool skip_special) {
  size_t length;
  return as_bytes(call, tin_tokenizer_decode(tokenizer, tokens, count, skip_special, &length), &length);
}

PyObject *py_tokenizer_escape(py_call *call, const tin_tokenizer *tokenizer, PyObject *text) {
  char *bytes;
  Py_ssize_t given_length;
  size_t length;
  if (PyBytes_AsStringAndSize(text, &bytes, &given_length) < 0) return NULL;
  return as_bytes(call, tin_tokenizer_escape(tokenizer, bytes, (size_t)given_length, &length), &length);
}

PyObject *py_tokenizer_chat_template(const tin_tokenizer *tokenizer) {
  const char *source = tin_tokenizer_chat_template(tokenizer);
  return PyBytes_FromString(source ? source : "");
}

PyObject *py_text_stream_add(py_call *call, tin_text_stream *stream, int64_t token) {
  size_t length;
  const char *text =
      token == TIN_NONE ? tin_text_stream_flush(stream, &length) : tin_text_stream_add(stream, token, &length);
  return as_bytes(call, text, &length);
}
