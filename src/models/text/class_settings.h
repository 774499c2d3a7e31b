/* What tokenizer_config.json changes in tokenizer.json. */
#ifndef TN_TEXT_CLASS_SETTINGS_H
#define TN_TEXT_CLASS_SETTINGS_H

#include "models/text/json_file.h"

/* Rewrites the steps of `description` as the class that a folder's `settings` name would build them. */
tin_status tn_apply_class_settings(json_t *description, const json_t *settings);

#endif
