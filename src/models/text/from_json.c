/* A tokenizer from tokenizer.json, and from the files beside it in a Hugging Face folder. The truncation and padding
 * that a file may remember from training are left out. */
#include "models/text/class_settings.h"
#include "models/text/json_file.h"
#include "models/text/json_steps.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

typedef struct reader {
  tin_tokenizer *tokenizer;
  tn_arena texts; /* for those that the tokenizer will copy */
} reader;

static bool is_set(const json_t *object, const char *key) { return json_is_true(json_object_get(object, key)); }

static const char *type_of(const json_t *part) {
  const char *type = json_string_value(json_object_get(part, "type"));
  return type ? type : "";
}

/* The subword model. */

static tin_status read_vocabulary(reader *r, json_t *vocabulary) {
  const char *key;
  json_t *entry;
  json_object_foreach(vocabulary, key, entry) {
    tn_str spelling = tn_json_key_text(&r->texts, key);
    TN_TRY(spelling.at ? tn_tokenizer_set_token(r->tokenizer, tn_json_index(entry), spelling, 0) : TIN_ERR_MEMORY);
  }
  size_t i;
  json_array_foreach(vocabulary, i, entry) {
    tn_str spelling = tn_json_text(&r->texts, json_array_get(entry, 0), "");
    double score = json_number_value(json_array_get(entry, 1));
    TN_TRY(spelling.at ? tn_tokenizer_set_token(r->tokenizer, (int64_t)i, spelling, score) : TIN_ERR_MEMORY);
  }
  return r->tokenizer->tokens.count ? TIN_OK : tin_fail(TIN_ERR_FORMAT, "tokenizer.json has no vocabulary");
}

static tin_status read_merges(reader *r, const json_t *merges) {
  for (int i = 0; i < (int)json_array_size(merges); i++) {
    const json_t *merge = json_array_get(merges, (size_t)i);
    bool is_pair = json_is_array(merge);
    tn_str left = tn_json_text(&r->texts, is_pair ? json_array_get(merge, 0) : merge, "");
    tn_str right = is_pair ? tn_json_text(&r->texts, json_array_get(merge, 1), "") : left;
    if (!left.at || !right.at) return TIN_ERR_MEMORY;
    TN_TRY(is_pair ? tn_tokenizer_add_merge(r->tokenizer, i, left, right)
                   : tn_tokenizer_add_spelled_merge(r->tokenizer, i, left));
  }
  return TIN_OK;
}

static tin_status read_model_kind(tin_tokenizer *t, const json_t *model) {
  const char *type = type_of(model);
  if (!*type) /* older files leave it to be told by the other keys */
    type = json_object_get(model, "merges")                     ? "BPE"
           : json_is_array(json_object_get(model, "vocab"))     ? "Unigram"
           : json_object_get(model, "max_input_chars_per_word") ? "WordPiece"
                                                                : "WordLevel";
  if (strcmp(type, "BPE") == 0)
    t->model = TN_BPE_BY_RANK;
  else if (strcmp(type, "Unigram") == 0)
    t->model = TN_UNIGRAM;
  else if (strcmp(type, "WordPiece") == 0)
    t->model = TN_WORDPIECE;
  else if (strcmp(type, "WordLevel") == 0)
    t->model = TN_WORD_LEVEL;
  else
    return tin_fail(TIN_ERR_UNSUPPORTED, "the model %s is not supported", type);
  if (json_number_value(json_object_get(model, "dropout")) == 0) return TIN_OK;
  return tin_fail(TIN_ERR_UNSUPPORTED, "BPE with dropout is not supported");
}

static tin_status read_model(reader *r, const json_t *model) {
  tin_tokenizer *t = r->tokenizer;
  TN_TRY(read_model_kind(t, model));
  TN_TRY(read_vocabulary(r, json_object_get(model, "vocab")));
  t->continuing = tn_json_text(&t->arena, json_object_get(model, "continuing_subword_prefix"), "");
  t->word_end = tn_json_text(&t->arena, json_object_get(model, "end_of_word_suffix"), "");
  tn_str unknown = tn_json_text(&r->texts, json_object_get(model, "unk_token"), "");
  if (!t->continuing.at || !t->word_end.at || !unknown.at) return TIN_ERR_MEMORY;
  int unknown_number = tn_json_index(json_object_get(model, "unk_id"));
  t->unknown = tn_tokenizer_token(t, unknown_number) ? unknown_number : tn_lexicon_get(&t->vocabulary, unknown);
  t->fuses_unknown = is_set(model, "fuse_unk");
  t->falls_back_to_bytes = is_set(model, "byte_fallback");
  t->takes_whole_words = is_set(model, "ignore_merges");
  t->longest_word = (size_t)tn_json_index(json_object_get(model, "max_input_chars_per_word"));
  return read_merges(r, json_object_get(model, "merges"));
}

/* Added tokens. */

/* `entry` is an object with a "content" and flags, or a plain string. A spelling that has a token keeps it; any other
 * takes `number`, or the next if that is -1. */
static tin_status read_added_token(reader *r, const json_t *entry, int number, bool is_special) {
  tin_tokenizer *t = r->tokenizer;
  tn_token token = {
      tn_json_text(&r->texts, json_is_string(entry) ? entry : json_object_get(entry, "content"), ""),
      .is_special = is_special || is_set(entry, "special"),
      .is_single_word = is_set(entry, "single_word"),
      .strips_left = is_set(entry, "lstrip"),
      .strips_right = is_set(entry, "rstrip"),
  };
  if (!token.spelling.length) return token.spelling.at ? TIN_OK : TIN_ERR_MEMORY;
  token.is_normalized = json_object_get(entry, "normalized") ? is_set(entry, "normalized") : !token.is_special;

  int known = tn_tokenizer_find(t, token.spelling);
  if (known < 0 && tn_tokenizer_token(t, number))
    return tin_fail(TIN_ERR_FORMAT, "the added token %.*s has the number of %.*s", TN_SHOWN(token.spelling),
                    TN_SHOWN(t->tokens.at[number].spelling));
  if (known >= 0 && number < 0 && t->tokens.at[known].is_added) { /* it is only being named */
    token = t->tokens.at[known];
    token.is_special = true;
  }
  return tn_tokenizer_add_token(t, known >= 0 ? known : number >= 0 ? number : t->tokens.count, token);
}

/* The post-processor. */

static tin_status add_frame_token(tin_tokenizer *t, tn_token_list *list, const json_t *number) {
  if (tn_json_index(number) < 0) return tin_fail(TIN_ERR_FORMAT, "its post_processor has a token with no number");
  return TN_ARENA_PUSH(&t->arena, list, tn_json_index(number)) ? TIN_OK : TIN_ERR_MEMORY;
}

static tin_status read_template_processing(tin_tokenizer *t, const json_t *part) {
  tn_token_list *list = &t->before;
  size_t i, j;
  json_t *item, *number;
  json_array_foreach(json_object_get(part, "single"), i, item) {
    const char *name = json_string_value(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    const json_t *token = name ? json_object_get(json_object_get(part, "special_tokens"), name) : NULL;
    if (name ? !token : list == &t->after)
      return tin_fail(TIN_ERR_UNSUPPORTED, "its TemplateProcessing repeats the text, or names a token that it lacks");
    if (!name) list = &t->after;
    json_array_foreach(json_object_get(token, "ids"), j, number) TN_TRY(add_frame_token(t, list, number));
  }
  return TIN_OK;
}

static tin_status read_post_processor(tin_tokenizer *t, const json_t *part) {
  const char *type = type_of(part);
  if (!part || json_is_null(part) || strcmp(type, "ByteLevel") == 0) return TIN_OK; /* that one only moves offsets */
  if (strcmp(type, "Sequence") == 0) {
    const json_t *parts = json_object_get(part, "processors");
    for (size_t i = 0; i < json_array_size(parts); i++) TN_TRY(read_post_processor(t, json_array_get(parts, i)));
    return TIN_OK;
  }
  if (t->before.count || t->after.count)
    return tin_fail(TIN_ERR_UNSUPPORTED, "the post_processor %s is not supported after one that adds tokens", type);
  if (strcmp(type, "TemplateProcessing") == 0) return read_template_processing(t, part);
  if (strcmp(type, "BertProcessing") != 0 && strcmp(type, "RobertaProcessing") != 0)
    return tin_fail(TIN_ERR_UNSUPPORTED, "the post_processor %s is not supported", type);
  TN_TRY(add_frame_token(t, &t->before, json_array_get(json_object_get(part, "cls"), 1)));
  return add_frame_token(t, &t->after, json_array_get(json_object_get(part, "sep"), 1));
}

static tin_status read_description(reader *r, const json_t *description) {
  TN_TRY(read_model(r, json_object_get(description, "model")));
  size_t i;
  json_t *entry;
  json_array_foreach(json_object_get(description, "added_tokens"), i, entry)
      TN_TRY(read_added_token(r, entry, tn_json_index(json_object_get(entry, "id")), false));
  TN_TRY(tn_tokenizer_read_steps(r->tokenizer, description));
  return read_post_processor(r->tokenizer, json_object_get(description, "post_processor"));
}

tin_status tn_tokenizer_read_json(tin_tokenizer *t, const char *path) {
  reader r = {t};
  json_t *description = tn_read_json_object(path);
  tin_status status = description ? read_description(&r, description) : tin_error_kind();
  json_decref(description);
  tn_arena_free(&r.texts);
  return status;
}

/* The other files of a folder. Their settings are gathered in one object, in which a later file's hide an earlier's. */

static bool has_file(const char *folder, const char *name, char path[PATH_MAX]) {
  return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX && access(path, F_OK) == 0;
}

static tin_status gather(json_t *settings, const char *folder, const char *name) {
  char path[PATH_MAX];
  if (!has_file(folder, name, path)) return TIN_OK;
  json_t *more = tn_read_json_object(path), *value;
  tin_status status = more ? TIN_OK : tin_error_kind();
  const char *key;
  json_object_foreach(more, key, value) {
    if (!json_is_null(value) && json_object_set(settings, key, value) != 0)
      status = tin_fail(TIN_ERR_MEMORY, "out of memory");
  }
  json_decref(more);
  return status;
}

/* A token that has a role is special, and templates know it by that name. */
static tin_status read_named_token(reader *r, const char *name, json_t *entry) {
  json_t *spelling = json_is_string(entry) ? entry : json_object_get(entry, "content");
  if (!json_string_length(spelling)) return TIN_OK;
  if (name && json_object_set(r->tokenizer->named, name, spelling) != 0)
    return tin_fail(TIN_ERR_MEMORY, "out of memory");
  return read_added_token(r, entry, -1, true);
}

static tin_status read_special_tokens(reader *r, json_t *settings) {
  static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                      "pad_token", "cls_token", "mask_token"};
  static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
  const char *key;
  json_t *entry;
  json_object_foreach(json_object_get(settings, "added_tokens_decoder"), key, entry) {
    char *end;
    long number = strtol(key, &end, 10);
    if (*end || number < 0 || number > INT_MAX)
      return tin_fail(TIN_ERR_FORMAT, "an added token has the number %s", key);
    TN_TRY(read_added_token(r, entry, (int)number, false));
  }
  for (int i = 0; i < TN_COUNT(roles); i++) TN_TRY(read_named_token(r, roles[i], json_object_get(settings, roles[i])));
  for (int i = 0; i < TN_COUNT(lists); i++) {
    size_t j;
    json_array_foreach(json_object_get(settings, lists[i]), j, entry) TN_TRY(read_named_token(r, NULL, entry));
    json_object_foreach(json_object_get(settings, lists[i]), key, entry) TN_TRY(read_named_token(r, key, entry));
  }
  return TIN_OK;
}

static void mark_turn_ends(tin_tokenizer *t, const json_t *numbers) {
  tn_token *end = tn_tokenizer_token(t, tn_json_index(numbers));
  if (end) end->ends_turn = true;
  for (size_t i = 0; i < json_array_size(numbers); i++) mark_turn_ends(t, json_array_get(numbers, i));
}

static tin_status read_chat_template(tin_tokenizer *t, const char *folder, const json_t *given) {
  char path[PATH_MAX];
  if (has_file(folder, "chat_template.jinja", path)) {
    tn_text text = {0};
    tin_status status = tn_read_text_file(path, &text);
    if (status == TIN_OK && !(t->chat_template = tn_str_copy(&t->arena, tn_str_in(&text)).at)) status = TIN_ERR_MEMORY;
    tn_text_free(&text);
    return status;
  }
  const json_t *chosen = given;
  for (size_t i = 0; i < json_array_size(given); i++) {
    const char *name = json_string_value(json_object_get(json_array_get(given, i), "name"));
    if (name && strcmp(name, "default") == 0) chosen = json_object_get(json_array_get(given, i), "template");
  }
  if (!json_string_length(chosen)) return TIN_OK;
  return (t->chat_template = tn_json_text(&t->arena, chosen, "").at) ? TIN_OK : TIN_ERR_MEMORY;
}

static tin_status read_folder(reader *r, const char *folder, json_t *description, json_t *settings) {
  tin_tokenizer *t = r->tokenizer;
  TN_TRY(gather(settings, folder, "config.json"));
  TN_TRY(gather(settings, folder, "generation_config.json"));
  TN_TRY(gather(settings, folder, "tokenizer_config.json"));
  if (!json_object_get(settings, "added_tokens_decoder")) TN_TRY(gather(settings, folder, "special_tokens_map.json"));
  TN_TRY(tn_apply_class_settings(description, settings));
  TN_TRY(read_description(r, description));
  t->splits_special = is_set(settings, "split_special_tokens");
  TN_TRY(read_special_tokens(r, settings));

  mark_turn_ends(t, json_object_get(settings, "eos_token_id"));
  tn_token *end =
      tn_tokenizer_token(t, tin_tokenizer_find(t, json_string_value(json_object_get(t->named, "eos_token"))));
  if (end) end->ends_turn = true;
  return read_chat_template(t, folder, json_object_get(settings, "chat_template"));
}

tin_status tn_tokenizer_read_folder(tin_tokenizer *t, const char *folder) {
  char path[PATH_MAX];
  if (!has_file(folder, "tokenizer.json", path))
    return tin_fail(TIN_ERR_IO, "there is no tokenizer.json; save_pretrained of transformers writes one");
  json_t *description = tn_read_json_object(path);
  if (!description) return tin_error_kind();
  reader r = {t};
  json_t *settings = json_object();
  tin_status status =
      settings ? read_folder(&r, folder, description, settings) : tin_fail(TIN_ERR_MEMORY, "out of memory");
  json_decref(settings);
  json_decref(description);
  tn_arena_free(&r.texts);
  return status;
}
