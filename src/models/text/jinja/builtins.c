/* Filters, tests, methods and functions. Each reads the arguments that it implements, and a call with any other is
 * refused. */
#include "models/text/jinja/jinja.h"

#include <stdio.h>
#include <time.h>
#include <utf8proc.h>

typedef tn_jinja_value value;
typedef tn_jinja_call call;

enum { LONGEST_RANGE = 100000 }; /* as in Jinja's sandbox */

static const value none = {TN_JINJA_NONE};

const value *tn_jinja_argument(call *c, int position, tn_str keyword) {
  for (int i = 0; i < c->count; i++) {
    if (c->keywords[i].length ? !tn_str_equal(c->keywords[i], keyword) : i != position) continue;
    c->taken |= 1u << i;
    return &c->arguments[i];
  }
  return NULL;
}

void tn_jinja_check_taken(const call *c) {
  if (c->taken != (1u << c->count) - 1) tn_jinja_refuse(c->jinja, "more arguments of ", c->name);
}

static value optional(call *c, int position, const char *keyword, value fallback) {
  const value *given = tn_jinja_argument(c, position, tn_str_of(keyword));
  return given ? *given : fallback;
}

static value required(call *c, int position, const char *keyword) {
  const value *given = tn_jinja_argument(c, position, tn_str_of(keyword));
  if (!given) tn_jinja_fail(c->jinja, "%.*s lacks an argument", TN_SHOWN(c->name));
  return *given;
}

static value string(const char *text) { return tn_jinja_string(tn_str_of(text)); }
static value empty(tn_jinja_type type) { return (value){type, .items = {0}}; }
static bool is_named(const call *c, const char *name) { return tn_str_is(c->name, name); }
static tn_str own_text(call *c) { return tn_jinja_print(c->jinja, c->self); }

/* Strings. */

static value to_string(call *c) { return tn_jinja_string(own_text(c)); }

static value to_int(call *c) {
  if (tn_jinja_is_number(c->self)) return tn_jinja_int(c->self.number);
  tn_str digits = tn_jinja_as_string(c->jinja, c->self);
  int64_t number = 0;
  for (size_t i = 0; i < digits.length; i++) {
    if (digits.at[i] < '0' || digits.at[i] > '9' || i == 18)
      tn_jinja_refuse(c->jinja, "on more than digits the filter ", c->name);
    number = 10 * number + digits.at[i] - '0';
  }
  return tn_jinja_int(number);
}

static value strip(call *c) {
  value given = optional(c, 0, "chars", none);
  tn_str set = given.type == TN_JINJA_NONE ? tn_str_of("") : tn_jinja_as_string(c->jinja, given);
  bool left = !is_named(c, "rstrip"), right = !is_named(c, "lstrip");
  return tn_jinja_string(tn_jinja_strip(own_text(c), given.type == TN_JINJA_NONE ? NULL : &set, left, right));
}

/* Whether a word with an unclosed < or [ goes on at the end of `text`, given whether one did at its start. */
static bool ends_in_brackets(tn_str text, bool is_open) {
  for (size_t i = 0; i < text.length; i++)
    if (text.at[i] && strchr("<[]> \n", text.at[i])) is_open = text.at[i] == '<' || text.at[i] == '[';
  return is_open;
}

/* A deletion inside brackets leaves an escape, or "<|im_/thinkend|>" in a message would become a special token. */
static value replace(call *c) {
  tn_str text = own_text(c), old = tn_jinja_print(c->jinja, required(c, 0, "old"));
  tn_str replacement = tn_jinja_print(c->jinja, required(c, 1, "new"));
  value count = optional(c, 2, "count", none);
  int64_t left = count.type == TN_JINJA_NONE ? -1 : tn_jinja_as_int(c->jinja, count);
  if (!old.length) tn_jinja_refuse(c->jinja, "an empty string in ", c->name);
  tn_jinja_text result = {0};
  bool is_open = false;
  for (size_t at; left != 0 && (at = tn_str_find(text, 0, old)) != SIZE_MAX; left -= left > 0) {
    is_open = ends_in_brackets(tn_str_part(text, 0, at), is_open);
    tn_jinja_write(c->jinja, &result, tn_str_part(text, 0, at));
    tn_jinja_write(c->jinja, &result, is_open && !replacement.length ? tn_str_of(TN_ESCAPE) : replacement);
    text = tn_str_from(text, at + old.length);
  }
  tn_jinja_write(c->jinja, &result, text);
  return tn_jinja_written(result);
}

static value split(call *c) {
  value given = optional(c, 0, "sep", none), parts = empty(TN_JINJA_LIST);
  tn_str text = own_text(c), separator = given.type == TN_JINJA_STRING ? given.text : tn_str_of("");
  int64_t left = tn_jinja_as_int(c->jinja, optional(c, 1, "maxsplit", tn_jinja_int(-1)));
  if (!separator.length) tn_jinja_refuse(c->jinja, "with no separator the method ", c->name);
  for (size_t at; left != 0 && (at = tn_str_find(text, 0, separator)) != SIZE_MAX; left -= left > 0) {
    TN_JINJA_PUSH(c->jinja, &parts.items, tn_jinja_string(tn_str_part(text, 0, at)));
    text = tn_str_from(text, at + separator.length);
  }
  TN_JINJA_PUSH(c->jinja, &parts.items, tn_jinja_string(text));
  return parts;
}

static value has_affix(call *c) {
  value given = required(c, 0, "");
  bool is_tuple = given.type == TN_JINJA_TUPLE;
  for (int i = 0; i < (is_tuple ? given.items.count : 1); i++) {
    tn_str affix = tn_jinja_as_string(c->jinja, is_tuple ? given.items.at[i] : given);
    if ((is_named(c, "startswith") ? tn_str_starts : tn_str_ends)(c->self.text, affix)) return tn_jinja_bool(true);
  }
  return tn_jinja_bool(false);
}

static value find(call *c) {
  size_t at = tn_str_find(own_text(c), 0, tn_jinja_as_string(c->jinja, required(c, 0, "")));
  return tn_jinja_int(at == SIZE_MAX ? -1 : (int64_t)tn_utf8_count(tn_str_part(c->self.text, 0, at)));
}

/* upper, lower, capitalize and title. Beyond ASCII, Python's cases depend on the context. */
static value change_case(call *c) {
  tn_str text = own_text(c);
  char *changed = tn_jinja_alloc(c->jinja, text.length, 1);
  bool is_upper = is_named(c, "upper"), is_lower = is_named(c, "lower"), is_title = is_named(c, "title");
  for (size_t i = 0; i < text.length; i++) {
    char byte = text.at[i];
    bool is_letter = (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z';
    bool raises = is_upper || (!is_lower && (i == 0 || (is_title && text.at[i - 1] == ' ')));
    int32_t code = byte & 0x80 ? tn_utf8_code(text, i) : -1;
    bool has_case =
        code >= 0 && (utf8proc_tolower(code) != code || (raises && utf8proc_category(code) <= UTF8PROC_CATEGORY_LT));
    if (has_case || (is_title && !is_letter && byte != ' '))
      tn_jinja_refuse(c->jinja, "on more than plain letters the case ", c->name);
    changed[i] = (char)(!is_letter ? byte : raises ? byte & ~0x20 : byte | 0x20);
  }
  return tn_jinja_string((tn_str){changed, text.length});
}

static value join_items(tn_jinja *j, value items, tn_str separator) {
  value list = tn_jinja_iterate(j, items);
  tn_jinja_text result = {0};
  for (int i = 0; i < list.items.count; i++) {
    if (i) tn_jinja_write(j, &result, separator);
    tn_jinja_write(j, &result, tn_jinja_print(j, list.items.at[i]));
  }
  return tn_jinja_written(result);
}

static value join_filter(call *c) {
  return join_items(c->jinja, c->self, tn_jinja_print(c->jinja, optional(c, 0, "d", string(""))));
}

static value join_method(call *c) { return join_items(c->jinja, required(c, 0, ""), c->self.text); }

/* JSON, as Python's json.dumps writes it. */

static void write_json_string(tn_jinja *j, tn_jinja_text *json, tn_str text) {
  static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
  tn_jinja_write(j, json, tn_str_of("\""));
  for (size_t i = 0; i < text.length; i++) {
    char escape[8] = {text.at[i]};
    const char *found = memchr(special, text.at[i], sizeof special - 1);
    if (found)
      snprintf(escape, sizeof escape, "\\%c", letters[found - special]);
    else if ((uint8_t)text.at[i] < ' ')
      snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)text.at[i]);
    tn_jinja_write(j, json, tn_str_of(escape));
  }
  tn_jinja_write(j, json, tn_str_of("\""));
}

/* `indent` is negative for one line. */
static void write_line(tn_jinja *j, tn_jinja_text *json, int64_t indent, int level) {
  for (int64_t i = 0; indent >= 0 && i <= indent * level; i++) tn_jinja_write(j, json, tn_str_of(i ? " " : "\n"));
}

static void write_json(tn_jinja *j, tn_jinja_text *json, value x, int64_t indent, int level);

static void write_json_items(tn_jinja *j, tn_jinja_text *json, value x, int64_t indent, int level) {
  bool is_dict = x.type == TN_JINJA_DICT;
  value list = tn_jinja_iterate(j, x);
  tn_jinja_write(j, json, tn_str_of(is_dict ? "{" : "["));
  for (int i = 0; i < list.items.count; i++) {
    if (i) tn_jinja_write(j, json, tn_str_of(indent < 0 ? ", " : ","));
    write_line(j, json, indent, level + 1);
    if (is_dict) write_json_string(j, json, tn_jinja_as_string(j, list.items.at[i]));
    if (is_dict) tn_jinja_write(j, json, tn_str_of(": "));
    write_json(j, json, is_dict ? x.table->entries.at[i].value : list.items.at[i], indent, level + 1);
  }
  if (list.items.count) write_line(j, json, indent, level);
  tn_jinja_write(j, json, tn_str_of(is_dict ? "}" : "]"));
}

static void write_json(tn_jinja *j, tn_jinja_text *json, value x, int64_t indent, int level) {
  tn_jinja_descend(j);
  if (x.type == TN_JINJA_NONE)
    tn_jinja_write(j, json, tn_str_of("null"));
  else if (x.type == TN_JINJA_BOOL)
    tn_jinja_write(j, json, tn_str_of(x.number ? "true" : "false"));
  else if (x.type == TN_JINJA_INT)
    tn_jinja_write(j, json, tn_jinja_print(j, x));
  else if (x.type == TN_JINJA_STRING)
    write_json_string(j, json, x.text);
  else if (tn_jinja_is_array(x) || x.type == TN_JINJA_DICT)
    write_json_items(j, json, x, indent, level);
  else
    tn_jinja_misuse(j, x, "written as JSON");
  j->depth--;
}

static value to_json(call *c) {
  if (tn_jinja_truth(optional(c, 0, "ensure_ascii", none))) tn_jinja_refuse(c->jinja, "ensure_ascii in ", c->name);
  value indent = optional(c, 1, "indent", none);
  tn_jinja_text json = {0};
  write_json(c->jinja, &json, c->self, indent.type == TN_JINJA_NONE ? -1 : (uint16_t)tn_jinja_as_int(c->jinja, indent),
             0);
  return tn_jinja_written(json);
}

/* Collections. */

static value to_list(call *c) { return tn_jinja_iterate(c->jinja, c->self); }

static value length(call *c) {
  if (c->self.type == TN_JINJA_GENERATOR) tn_jinja_misuse(c->jinja, c->self, "measured");
  if (tn_jinja_is_array(c->self)) return tn_jinja_int(c->self.items.count);
  return tn_jinja_int(c->self.type == TN_JINJA_STRING ? (int64_t)tn_utf8_count(own_text(c)) : to_list(c).items.count);
}

static value first_or_last(call *c) {
  return tn_jinja_item(c->jinja, to_list(c), tn_jinja_int(is_named(c, "first") ? 0 : -1), false);
}

static value reverse(call *c) {
  bool is_string = c->self.type == TN_JINJA_STRING;
  value reversed = tn_jinja_slice(c->jinja, is_string ? c->self : to_list(c), (value[]){none, none, tn_jinja_int(-1)});
  if (!is_string) reversed.type = TN_JINJA_GENERATOR;
  return reversed;
}

static value unique(call *c) {
  value list = to_list(c), kept = empty(TN_JINJA_GENERATOR), seen = tn_jinja_table_new(c->jinja, TN_JINJA_DICT);
  for (int i = 0; i < list.items.count; i++) {
    value key = list.items.at[i];
    if (key.type == TN_JINJA_STRING) key = change_case(&(call){c->jinja, tn_str_of("lower"), key});
    if (!tn_jinja_find(c->jinja, seen.table, key)) TN_JINJA_PUSH(c->jinja, &kept.items, list.items.at[i]);
    tn_jinja_set(c->jinja, seen.table, key, none);
  }
  return kept;
}

static value with_default(call *c) {
  value fallback = optional(c, 0, "default_value", string(""));
  bool replaces_false = tn_jinja_truth(optional(c, 1, "boolean", none));
  return c->self.type == TN_JINJA_UNDEFINED || (replaces_false && !tn_jinja_truth(c->self)) ? fallback : c->self;
}

static value get(call *c) {
  const value *found = tn_jinja_find(c->jinja, c->self.table, required(c, 0, ""));
  value fallback = optional(c, 1, "", none);
  return found ? *found : fallback;
}

/* items and values */
static value entries(call *c) {
  value list = empty(TN_JINJA_LIST);
  if (c->self.type == TN_JINJA_UNDEFINED) return list;
  if (c->self.type != TN_JINJA_DICT) tn_jinja_misuse(c->jinja, c->self, "used as a dict");
  for (int i = 0; i < c->self.table->entries.count; i++) {
    value pair = empty(TN_JINJA_TUPLE);
    TN_JINJA_PUSH(c->jinja, &pair.items, c->self.table->entries.at[i].key);
    TN_JINJA_PUSH(c->jinja, &pair.items, c->self.table->entries.at[i].value);
    TN_JINJA_PUSH(c->jinja, &list.items, is_named(c, "items") ? pair : pair.items.at[1]);
  }
  return list;
}

static value items_filter(call *c) {
  value pairs = entries(c);
  pairs.type = TN_JINJA_GENERATOR;
  return pairs;
}

static value attribute(call *c, value x, value name) {
  if (tn_str_find(tn_jinja_as_string(c->jinja, name), 0, tn_str_of(".")) != SIZE_MAX)
    tn_jinja_refuse(c->jinja, "a dotted attribute in ", c->name);
  return tn_jinja_item(c->jinja, x, name, false);
}

/* Applies to `x` the filter or the test that argument `position` names, with the arguments after that one. */
static value delegate(call *c, value (*apply)(call *c), int position, value x) {
  call inner = {c->jinja, tn_jinja_as_string(c->jinja, c->arguments[position]), x};
  for (int i = position + 1; i < c->count; i++, inner.count++)
    inner.arguments[inner.count] = c->arguments[i], inner.keywords[inner.count] = c->keywords[i];
  return apply(&inner);
}

/* select, reject, selectattr and rejectattr */
static value choose(call *c) {
  bool by_attribute = tn_str_ends(c->name, tn_str_of("attr")), selects = c->name.at[0] == 's';
  value list = tn_jinja_truth(c->self) ? to_list(c) : empty(TN_JINJA_LIST), kept = empty(TN_JINJA_GENERATOR);
  for (int i = 0; i < list.items.count; i++) {
    value x = by_attribute ? attribute(c, list.items.at[i], required(c, 0, "")) : list.items.at[i];
    if (c->count > by_attribute) x = delegate(c, tn_jinja_test, by_attribute, x);
    if (tn_jinja_truth(x) == selects) TN_JINJA_PUSH(c->jinja, &kept.items, list.items.at[i]);
  }
  c->taken = (1u << c->count) - 1;
  return kept;
}

static value map(call *c) {
  value list = tn_jinja_truth(c->self) ? to_list(c) : empty(TN_JINJA_LIST), mapped = empty(TN_JINJA_GENERATOR);
  const value *name = tn_jinja_argument(c, -1, tn_str_of("attribute"));
  if (!name) required(c, 0, ""), c->taken = (1u << c->count) - 1;
  for (int i = 0; i < list.items.count; i++) {
    value x = name ? attribute(c, list.items.at[i], *name) : delegate(c, tn_jinja_filter, 0, list.items.at[i]);
    TN_JINJA_PUSH(c->jinja, &mapped.items, x);
  }
  return mapped;
}

/* Functions. */

static value range(call *c) {
  int64_t bounds[3] = {0, 0, 1}; /* start, end, step */
  required(c, 0, "");
  for (int i = 0; i < TN_MIN(c->count, 3); i++)
    bounds[c->count == 1 ? 1 : i] = tn_jinja_as_int(c->jinja, required(c, i, ""));
  value list = empty(TN_JINJA_LIST);
  for (int64_t i = bounds[0]; bounds[2] > 0 ? i < bounds[1] : i > bounds[1];) {
    if (list.items.count == LONGEST_RANGE) tn_jinja_fail(c->jinja, "a range has over %d items", LONGEST_RANGE);
    TN_JINJA_PUSH(c->jinja, &list.items, tn_jinja_int(i));
    if (__builtin_add_overflow(i, bounds[2], &i)) break;
  }
  return list;
}

/* namespace and dict */
static value gather_keywords(call *c) {
  value made = tn_jinja_table_new(c->jinja, is_named(c, "dict") ? TN_JINJA_DICT : TN_JINJA_NAMESPACE);
  const value *copied =
      c->count && c->arguments[0].type == TN_JINJA_DICT ? tn_jinja_argument(c, 0, tn_str_of("")) : NULL;
  for (int i = 0; copied && i < copied->table->entries.count; i++)
    TN_JINJA_PUSH(c->jinja, &made.table->entries, copied->table->entries.at[i]);
  for (int i = 0; i < c->count; i++)
    if (c->keywords[i].length)
      tn_jinja_set(c->jinja, made.table, tn_jinja_string(c->keywords[i]), *tn_jinja_argument(c, -1, c->keywords[i]));
  return made;
}

static value raise_exception(call *c) {
  tn_str message = tn_jinja_print(c->jinja, required(c, 0, "message"));
  tn_jinja_fail(c->jinja, "%.*s", TN_SHOWN(message));
}

static value strftime_now(call *c) {
  tn_jinja_text format = {0};
  tn_jinja_write(c->jinja, &format, tn_jinja_as_string(c->jinja, required(c, 0, "format")));
  tn_jinja_write(c->jinja, &format, (tn_str){"", 1});
  size_t capacity = 32 * (size_t)format.count;
  char *text = tn_jinja_alloc(c->jinja, capacity, 1);
  struct tm now;
  localtime_r(&(time_t){time(NULL)}, &now);
  return tn_jinja_string((tn_str){text, strftime(text, capacity, format.at, &now)});
}

static value not_implemented(call *c) { tn_jinja_refuse(c->jinja, "the function ", c->name); }

/* The tables. */

typedef struct builtin {
  const char *name;
  value (*run)(call *c);
} builtin;

static const builtin filters[] = {
    {"capitalize", change_case},
    {"count", length},
    {"d", with_default},
    {"default", with_default},
    {"first", first_or_last},
    {"int", to_int},
    {"items", items_filter},
    {"join", join_filter},
    {"last", first_or_last},
    {"length", length},
    {"list", to_list},
    {"lower", change_case},
    {"map", map},
    {"reject", choose},
    {"rejectattr", choose},
    {"replace", replace},
    {"reverse", reverse},
    {"select", choose},
    {"selectattr", choose},
    {"string", to_string},
    {"title", change_case},
    {"tojson", to_json},
    {"trim", strip},
    {"unique", unique},
    {"upper", change_case},
    {0},
};

static const builtin string_methods[] = {
    {"capitalize", change_case},
    {"endswith", has_affix},
    {"find", find},
    {"join", join_method},
    {"lower", change_case},
    {"lstrip", strip},
    {"replace", replace},
    {"rstrip", strip},
    {"split", split},
    {"startswith", has_affix},
    {"strip", strip},
    {"title", change_case},
    {"upper", change_case},
    {0},
};

static const builtin dict_methods[] = {{"get", get}, {"items", entries}, {"keys", to_list}, {"values", entries}, {0}};

static const builtin functions[] = {
    {"cycler", not_implemented},
    {"dict", gather_keywords},
    {"joiner", not_implemented},
    {"lipsum", not_implemented},
    {"namespace", gather_keywords},
    {"raise_exception", raise_exception},
    {"range", range},
    {"strftime_now", strftime_now},
    {0},
};

static const builtin *find_builtin(const builtin *table, tn_str name) {
  while (table->name && !tn_str_is(name, table->name)) table++;
  return table->name ? table : NULL;
}

static value run_builtin(call *c, const builtin *table, const char *what) {
  const builtin *found = table ? find_builtin(table, c->name) : NULL;
  if (!found) tn_jinja_refuse(c->jinja, what, c->name);
  value result = found->run(c);
  if (result.type == TN_JINJA_GENERATOR && !result.is_spent)
    result.is_spent = tn_jinja_alloc(c->jinja, 1, sizeof(bool));
  tn_jinja_check_taken(c);
  return result;
}

bool tn_jinja_is_function(tn_str name) { return find_builtin(functions, name); }

value tn_jinja_function(call *c) { return run_builtin(c, functions, "the function "); }

value tn_jinja_filter(call *c) { return run_builtin(c, filters, "the filter "); }

value tn_jinja_method(call *c) {
  tn_jinja_type type = c->self.type;
  if (type <= TN_JINJA_NONE) tn_jinja_misuse(c->jinja, c->self, "asked for a method");
  return run_builtin(c,
                     type == TN_JINJA_STRING ? string_methods
                     : type == TN_JINJA_DICT ? dict_methods
                                             : NULL,
                     "the method ");
}

/* Tests. */

#define IS(type) (1u << TN_JINJA_##type)
#define HAS_ITEMS (IS(UNDEFINED) | IS(STRING) | IS(LIST) | IS(TUPLE) | IS(DICT))

static const struct {
  const char *name;
  unsigned types;
} type_tests[] = {
    {"boolean", IS(BOOL)},
    {"defined", ~IS(UNDEFINED)},
    {"float", 0},
    {"integer", IS(INT)},
    {"iterable", HAS_ITEMS | IS(GENERATOR)},
    {"mapping", IS(DICT)},
    {"none", IS(NONE)},
    {"number", IS(BOOL) | IS(INT)},
    {"sequence", HAS_ITEMS},
    {"string", IS(STRING)},
    {"undefined", IS(UNDEFINED)},
};

static const char *const operator_tests[][2] = {
    {"==", "=="}, {"eq", "=="}, {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"in", "in"}, {"<", "<"},
    {"lt", "<"},  {"<=", "<="}, {"le", "<="},      {">", ">"},   {"gt", ">"},  {">=", ">="}, {"ge", ">="},
};

/* Python's `is`, for the values that have one object each. */
static bool is_same(call *c, value other) {
  if (other.type != TN_JINJA_NONE && other.type != TN_JINJA_BOOL)
    tn_jinja_refuse(c->jinja, "on this value the test ", c->name);
  return c->self.type == other.type && tn_jinja_equal(c->jinja, c->self, other);
}

static bool passes(call *c) {
  for (int i = 0; i < TN_COUNT(type_tests); i++)
    if (is_named(c, type_tests[i].name)) return type_tests[i].types >> c->self.type & 1;
  for (int i = 0; i < TN_COUNT(operator_tests); i++)
    if (is_named(c, operator_tests[i][0]))
      return tn_jinja_operate(c->jinja, tn_str_of(operator_tests[i][1]), c->self, required(c, 0, "")).number;
  if (is_named(c, "true") || is_named(c, "false")) return is_same(c, tn_jinja_bool(is_named(c, "true")));
  if (is_named(c, "sameas")) return is_same(c, required(c, 0, ""));
  if (is_named(c, "odd") || is_named(c, "even")) return (tn_jinja_as_int(c->jinja, c->self) & 1) == is_named(c, "odd");
  tn_jinja_refuse(c->jinja, "the test ", c->name);
}

value tn_jinja_test(call *c) {
  bool has_passed = passes(c);
  tn_jinja_check_taken(c);
  return tn_jinja_bool(has_passed);
}
