/* What tinsmith.llm.text calls. Text crosses as bytes, since it may hold zeros and escapes. */
#ifndef PY_PRIVATE_TEXT_H
#define PY_PRIVATE_TEXT_H

#include "binding.h"
#include "tinsmith/models/tokenizer.h"

/** The list of the tokens of `text`.
 *  @python _core.tokenizer_encode({call}, tokenizer, text, flags) */
PyObject *py_tokenizer_encode(py_call *call, const tin_tokenizer *tokenizer, PyObject *text, int flags);
/** The text of `tokens`.
 *  @python _core.tokenizer_decode({call}, tokenizer, tokens, skip_special) */
PyObject *py_tokenizer_decode(py_call *call, const tin_tokenizer *tokenizer, const int64_t *tokens, int count,
                              bool skip_special);
/** `text` with an escape in each special token.
 *  @python _core.tokenizer_escape({call}, tokenizer, text) */
PyObject *py_tokenizer_escape(py_call *call, const tin_tokenizer *tokenizer, PyObject *text);
/** The chat template, which is empty if there is none.
 *  @python _core.tokenizer_chat_template(tokenizer) */
PyObject *py_tokenizer_chat_template(const tin_tokenizer *tokenizer);
/** The text that `token` adds, or for None that which still waits.
 *  @python _core.text_stream_add({call}, stream, token=None) */
PyObject *py_text_stream_add(py_call *call, tin_text_stream *stream, int64_t token);

#endif
