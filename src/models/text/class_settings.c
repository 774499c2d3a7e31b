/* Most classes of `transformers` take the vocabulary from tokenizer.json and build their steps anew, from `legacy`,
 * `add_prefix_space` and `do_lower_case`. Where the two files disagree, those settings decide. */
#include "models/text/class_settings.h"

#include "models/text/steps.h"

static const char *text_of(const json_t *object, const char *key) {
  const char *text = json_string_value(json_object_get(object, key));
  return text ? text : "";
}

static bool flag(const json_t *object, const char *key, bool fallback) {
  const json_t *value = json_object_get(object, key);
  return json_is_boolean(value) ? json_is_true(value) : fallback;
}

/* Whether `name` is among `names`, each of which ends in a space. */
static bool is_among(tn_str name, const char *names) {
  for (const char *end; (end = strchr(names, ' ')); names = end + 1)
    if ((size_t)(end - names) == name.length && memcmp(names, name.at, name.length) == 0) return true;
  return false;
}

/* `part` if it has this type, or else such a member of its Sequence; or NULL. */
static json_t *find_part(json_t *part, const char *type) {
  if (strcmp(text_of(part, "type"), type) == 0) return part;
  json_t *members = json_object_get(part, json_object_get(part, "normalizers") ? "normalizers" : "pretokenizers");
  json_t *found = NULL;
  for (size_t i = 0; !found && i < json_array_size(members); i++) found = find_part(json_array_get(members, i), type);
  return found;
}

static json_t *part_of(const json_t *description, const char *stage, const char *type) {
  return find_part(json_object_get(description, stage), type);
}

/* Takes `value`. Does nothing where there is no `part`. */
static tin_status set(json_t *part, const char *key, json_t *value) {
  if (part) return json_object_set_new(part, key, value) == 0 ? TIN_OK : tin_fail(TIN_ERR_MEMORY, "out of memory");
  json_decref(value);
  return TIN_OK;
}

static tin_status rebuild_llama(json_t *description, const json_t *settings, bool is_legacy) {
  if (part_of(description, "pre_tokenizer", "ByteLevel")) return TIN_OK; /* Llama 3's kind, under the older name */
  bool adds_space = flag(settings, "add_prefix_space", true);
  const char *scheme = !adds_space ? "never" : is_legacy ? "always" : "first";
  TN_TRY(set(description, "normalizer", json_null()));
  TN_TRY(set(description, "pre_tokenizer",
             json_pack("{ss ss sb}", "type", "Metaspace", "prepend_scheme", scheme, "split", false)));
  return set(description, "decoder",
             json_pack("{ss s[{ss s{ss} ss} {ss} {ss} {ss ss sf}]}", "type", "Sequence", "decoders", "type", "Replace",
                       "pattern", "String", TN_METASPACE, "content", " ", "type", "ByteFallback", "type", "Fuse",
                       "type", "Strip", "content", " ", "start", adds_space ? 1.0 : 0.0));
}

static tin_status llama(json_t *description, const json_t *settings) {
  return rebuild_llama(description, settings, flag(settings, "legacy", false));
}

static tin_status code_llama(json_t *description, const json_t *settings) {
  return rebuild_llama(description, settings, false);
}

static tin_status bert(json_t *description, const json_t *settings) {
  json_t *part = part_of(description, "normalizer", "BertNormalizer");
  bool lowers = flag(settings, "do_lower_case", true);
  TN_TRY(set(part, "lowercase", json_boolean(lowers)));
  TN_TRY(set(part, "strip_accents", json_boolean(flag(settings, "strip_accents", lowers))));
  return set(part, "handle_chinese_chars", json_boolean(flag(settings, "tokenize_chinese_chars", true)));
}

static tin_status byte_level(json_t *description, const json_t *settings) {
  return set(part_of(description, "pre_tokenizer", "ByteLevel"), "add_prefix_space",
             json_boolean(flag(settings, "add_prefix_space", false)));
}

static tin_status xlm_roberta(json_t *description, const json_t *settings) {
  static const char *const stages[] = {"pre_tokenizer", "decoder"};
  for (int i = 0; i < TN_COUNT(stages); i++) {
    json_t *part = part_of(description, stages[i], "Metaspace");
    TN_TRY(set(part, "prepend_scheme", json_string("always")));
    TN_TRY(set(part, "add_prefix_space", json_boolean(flag(settings, "add_prefix_space", true))));
  }
  return TIN_OK;
}

static tin_status check_agreement(const json_t *settings, const char *name, const json_t *part, const char *key) {
  bool in_file = flag(part, key, true);
  if (!part || flag(settings, name, in_file) == in_file) return TIN_OK;
  return tin_fail(TIN_ERR_UNSUPPORTED, "tokenizer_config.json and tokenizer.json disagree on %s, for the class %s",
                  name, text_of(settings, "tokenizer_class"));
}

/* Each has the names of its classes, without "Tokenizer", and the model types that imply it where none is named. */
static const struct {
  const char *classes, *model_types;
  tin_status (*rebuild)(json_t *description, const json_t *settings);
} families[] = {
    {"Llama ", "", llama},
    {"CodeLlama ", "", code_llama},
    {"Bert DistilBert Electra MobileBert MPNet ", "bert distilbert electra mobilebert mpnet ", bert},
    {"GPT2 GPTNeoX Qwen2 Roberta Bart ", "gpt2 gpt_neox qwen2 qwen3 roberta bart ", byte_level},
    {"XLMRoberta ", "xlm-roberta ", xlm_roberta},
};

/* For these, `transformers` reads tokenizer.json as it is, whatever class is named. */
static const char verbatim_model_types[] = "granite granitemoe granitemoehybrid granitemoeshared ministral ministral3 "
                                           "mistral mistral3 mixtral olmo2 olmo3 phi3 phimoe stablelm ";

tin_status tn_apply_class_settings(json_t *description, const json_t *settings) {
  tn_str name = tn_str_of(text_of(settings, "tokenizer_class")), type = tn_str_of(text_of(settings, "model_type"));
  name.length = TN_MIN(name.length, tn_str_find(name, 0, tn_str_of("Tokenizer")));
  if (is_among(type, verbatim_model_types)) return TIN_OK;
  bool is_named = *name.at;
  for (int i = 0; i < TN_COUNT(families); i++)
    if (is_named ? is_among(name, families[i].classes) : is_among(type, families[i].model_types))
      return families[i].rebuild(description, settings);
  if (!name.length || is_among(name, "PreTrained ")) return TIN_OK; /* none, or one that builds nothing */
  TN_TRY(check_agreement(settings, "do_lower_case", part_of(description, "normalizer", "BertNormalizer"), "lowercase"));
  return check_agreement(settings, "add_prefix_space", part_of(description, "pre_tokenizer", "ByteLevel"),
                         "add_prefix_space");
}
