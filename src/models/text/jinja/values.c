/* What Python, and Jinja's sandbox on top of it, do with values. */
#include "models/text/jinja/jinja.h"

#include <stdio.h>

typedef tn_jinja_value value;

static const char *const type_names[] = {"undefined", "none",        "a bool", "an integer",  "a string",   "a list",
                                         "a tuple",   "a generator", "a dict", "a namespace", "a function", "a macro"};

void tn_jinja_misuse(tn_jinja *j, value x, const char *use) {
  if (x.type == TN_JINJA_UNDEFINED) tn_jinja_fail(j, "'%.*s' is undefined", TN_SHOWN(x.text));
  tn_jinja_fail(j, "%s cannot be %s", type_names[x.type], use);
}

tn_str tn_jinja_as_string(tn_jinja *j, value x) {
  if (x.type != TN_JINJA_STRING) tn_jinja_misuse(j, x, "used as a string");
  tn_jinja_spend(j, x.text.length / 16);
  return x.text;
}

int64_t tn_jinja_as_int(tn_jinja *j, value x) {
  if (!tn_jinja_is_number(x)) tn_jinja_misuse(j, x, "used as an integer");
  return x.number;
}

value tn_jinja_table_new(tn_jinja *j, tn_jinja_type type) {
  return (value){type, .table = tn_jinja_alloc(j, 1, sizeof(tn_jinja_table))};
}

value *tn_jinja_find(tn_jinja *j, const tn_jinja_table *table, value key) {
  for (int i = 0; i < table->entries.count; i++)
    if (tn_jinja_equal(j, table->entries.at[i].key, key)) return &table->entries.at[i].value;
  return NULL;
}

void tn_jinja_set(tn_jinja *j, tn_jinja_table *table, value key, value x) {
  value *found = tn_jinja_find(j, table, key);
  if (found)
    *found = x;
  else
    TN_JINJA_PUSH(j, &table->entries, (tn_jinja_entry){key, x});
}

void tn_jinja_define(tn_jinja *j, tn_jinja_table *table, const char *name, value x) {
  tn_jinja_set(j, table, tn_jinja_string(tn_str_of(name)), x);
}

bool tn_jinja_truth(value x) {
  if (tn_jinja_is_number(x)) return x.number;
  if (tn_jinja_is_array(x)) return x.items.count;
  if (x.type == TN_JINJA_STRING) return x.text.length;
  return x.type == TN_JINJA_DICT ? x.table->entries.count : x.type > TN_JINJA_NONE;
}

static bool have_equal_parts(tn_jinja *j, value a, value b) {
  if (tn_jinja_is_array(a)) {
    for (int i = 0; i < a.items.count && i < b.items.count; i++)
      if (!tn_jinja_equal(j, a.items.at[i], b.items.at[i])) return false;
    return a.items.count == b.items.count;
  }
  if (a.type != TN_JINJA_DICT) tn_jinja_refuse(j, "== on ", tn_str_of(type_names[a.type]));
  for (int i = 0; i < a.table->entries.count; i++) {
    const value *other = tn_jinja_find(j, b.table, a.table->entries.at[i].key);
    if (!other || !tn_jinja_equal(j, a.table->entries.at[i].value, *other)) return false;
  }
  return a.table->entries.count == b.table->entries.count;
}

bool tn_jinja_equal(tn_jinja *j, value a, value b) {
  tn_jinja_spend(j, 1);
  if (tn_jinja_is_number(a) && tn_jinja_is_number(b)) return a.number == b.number;
  if (a.type != b.type || a.type <= TN_JINJA_NONE) return a.type == b.type;
  if (a.type == TN_JINJA_STRING)
    return a.text.length == b.text.length && tn_str_equal(tn_jinja_as_string(j, a), b.text);
  tn_jinja_descend(j);
  bool is_equal = have_equal_parts(j, a, b);
  j->depth--;
  return is_equal;
}

tn_str tn_jinja_print(tn_jinja *j, value x) {
  if (x.type == TN_JINJA_STRING) return tn_jinja_as_string(j, x);
  if (x.type <= TN_JINJA_BOOL)
    return tn_str_of(x.type == TN_JINJA_UNDEFINED ? ""
                     : x.type == TN_JINJA_NONE    ? "None"
                     : x.number                   ? "True"
                                                  : "False");
  if (x.type != TN_JINJA_INT) tn_jinja_refuse(j, "the text of ", tn_str_of(type_names[x.type]));
  char *digits = tn_jinja_alloc(j, 24, 1);
  return (tn_str){digits, (size_t)snprintf(digits, 24, "%lld", (long long)x.number)};
}

value tn_jinja_iterate(tn_jinja *j, value x) {
  value list = {TN_JINJA_LIST, .items = {0}};
  if (x.is_spent && *x.is_spent) tn_jinja_refuse(j, "twice ", tn_str_of(type_names[x.type]));
  if (x.is_spent) *x.is_spent = true;
  if (tn_jinja_is_array(x) || x.type == TN_JINJA_GENERATOR) {
    tn_jinja_spend(j, (size_t)x.items.count);
    list.items = x.items;
  } else if (x.type == TN_JINJA_STRING) {
    for (size_t at = 0; at < x.text.length; at = tn_utf8_next(x.text, at))
      TN_JINJA_PUSH(j, &list.items, tn_jinja_string(tn_str_part(x.text, at, tn_utf8_next(x.text, at))));
  } else if (x.type == TN_JINJA_DICT) {
    for (int i = 0; i < x.table->entries.count; i++) TN_JINJA_PUSH(j, &list.items, x.table->entries.at[i].key);
  } else if (x.type != TN_JINJA_UNDEFINED) {
    tn_jinja_misuse(j, x, "looped over");
  }
  return list;
}

static bool is_stripped(tn_str text, size_t at, const tn_str *set) {
  if (set) return tn_str_find(*set, 0, tn_str_part(text, at, tn_utf8_next(text, at))) != SIZE_MAX;
  int32_t code = tn_utf8_code(text, at);
  return tn_is_white_space(code) || (code >= 0x1c && code <= 0x1f);
}

tn_str tn_jinja_strip(tn_str text, const tn_str *set, bool left, bool right) {
  while (left && text.length && is_stripped(text, 0, set)) text = tn_str_from(text, tn_utf8_next(text, 0));
  while (right && text.length && is_stripped(text, tn_utf8_previous(text, text.length), set))
    text.length = tn_utf8_previous(text, text.length);
  return text;
}

/* Items and slices. */

/* Whether Python has a method of this name, which Jinja would give where we have no value. */
static bool names_method(value x, value key) {
  static const char *const of_dicts[] = {"copy", "get", "items", "keys", "values", NULL};
  static const char *const of_others[] = {"count", "format", "index", "join", "replace",
                                          "split", "strip",  "title", NULL};
  bool has_methods = x.type >= TN_JINJA_STRING && x.type <= TN_JINJA_DICT && key.type == TN_JINJA_STRING;
  for (const char *const *name = x.type == TN_JINJA_DICT ? of_dicts : of_others; has_methods && *name; name++)
    if (tn_str_is(key.text, *name)) return true;
  return false;
}

value tn_jinja_item(tn_jinja *j, value x, value key, bool is_attribute) {
  if (x.type == TN_JINJA_UNDEFINED) tn_jinja_misuse(j, x, "");
  const value *found = x.type == TN_JINJA_DICT || x.type == TN_JINJA_NAMESPACE ? tn_jinja_find(j, x.table, key) : NULL;
  if ((is_attribute || !found) && names_method(x, key)) tn_jinja_refuse(j, "without calling it the method ", key.text);
  if (found) return *found;
  if (tn_jinja_is_number(key) && (tn_jinja_is_array(x) || x.type == TN_JINJA_STRING)) {
    value list = x.type == TN_JINJA_STRING ? tn_jinja_iterate(j, x) : x;
    int64_t index = key.number < 0 ? key.number + list.items.count : key.number;
    if (index >= 0 && index < list.items.count) return list.items.at[index];
  }
  return tn_jinja_undefined(key.type == TN_JINJA_STRING ? key.text : tn_str_of("an item"));
}

static int64_t slice_bound(tn_jinja *j, value bound, int64_t count, int64_t step, bool is_start) {
  int64_t least = step < 0 ? -1 : 0, most = count + least;
  if (bound.type == TN_JINJA_NONE) return is_start == (step < 0) ? most : least;
  int64_t index = tn_jinja_as_int(j, bound);
  return index < 0 ? TN_MAX(index + count, least) : TN_MIN(index, most);
}

value tn_jinja_slice(tn_jinja *j, value x, const value bounds[3]) {
  if (!tn_jinja_is_array(x) && x.type != TN_JINJA_STRING) tn_jinja_misuse(j, x, "sliced");
  value all = tn_jinja_iterate(j, x), part = {x.type, .items = {0}};
  int64_t step = bounds[2].type == TN_JINJA_NONE ? 1 : tn_jinja_as_int(j, bounds[2]);
  if (step == 0 || step != (int32_t)step) tn_jinja_fail(j, "a slice has the step %lld", (long long)step);
  int64_t end = slice_bound(j, bounds[1], all.items.count, step, false);
  tn_jinja_text text = {0};
  for (int64_t i = slice_bound(j, bounds[0], all.items.count, step, true); step > 0 ? i < end : i > end; i += step) {
    if (x.type == TN_JINJA_STRING)
      tn_jinja_write(j, &text, all.items.at[i].text);
    else
      TN_JINJA_PUSH(j, &part.items, all.items.at[i]);
  }
  return x.type == TN_JINJA_STRING ? tn_jinja_written(text) : part;
}

/* Operators. */

static value join_strings(tn_jinja *j, tn_str a, tn_str b) {
  char *joined = tn_jinja_alloc(j, a.length + b.length, 1);
  memcpy(joined, a.at, a.length);
  memcpy(joined + a.length, b.at, b.length);
  return tn_jinja_string((tn_str){joined, a.length + b.length});
}

static value join_arrays(tn_jinja *j, value a, value b) {
  a.items.capacity = a.items.count; /* so that it moves, and no other list sees the new items */
  for (int i = 0; i < b.items.count; i++) TN_JINJA_PUSH(j, &a.items, b.items.at[i]);
  return a;
}

static value repeat(tn_jinja *j, tn_str text, int64_t times) {
  tn_jinja_text result = {0};
  for (int64_t i = 0; i < times && text.length; i++) tn_jinja_write(j, &result, text);
  return tn_jinja_written(result);
}

static bool contains(tn_jinja *j, value whole, value part) {
  if (whole.type == TN_JINJA_STRING)
    return tn_str_find(tn_jinja_as_string(j, whole), 0, tn_jinja_as_string(j, part)) != SIZE_MAX;
  value list = tn_jinja_iterate(j, whole);
  for (int i = 0; i < list.items.count; i++)
    if (tn_jinja_equal(j, list.items.at[i], part)) return true;
  return false;
}

static value compute(tn_jinja *j, tn_str sign, int64_t a, int64_t b) {
  if (sign.at[0] == '<' || sign.at[0] == '>')
    return tn_jinja_bool(a == b ? sign.length == 2 : (a < b) == (sign.at[0] == '<'));
  int64_t result = 0;
  bool overflows = a == INT64_MIN;
  if (tn_str_is(sign, "+"))
    overflows = __builtin_add_overflow(a, b, &result);
  else if (tn_str_is(sign, "-"))
    overflows = __builtin_sub_overflow(a, b, &result);
  else if (tn_str_is(sign, "*"))
    overflows = __builtin_mul_overflow(a, b, &result);
  else if (!tn_str_is(sign, "//") && !tn_str_is(sign, "%"))
    tn_jinja_refuse(j, "the operator ", sign);
  else if (b == 0)
    tn_jinja_fail(j, "it divides by zero");
  else if (!overflows) {
    bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
    result = sign.at[0] == '%' ? a % b + (rounds_down ? b : 0) : a / b - rounds_down;
  }
  if (overflows) tn_jinja_refuse(j, "an integer of over 64 bits, from ", sign);
  return tn_jinja_int(result);
}

value tn_jinja_operate(tn_jinja *j, tn_str sign, value a, value b) {
  if (tn_str_is(sign, "==") || tn_str_is(sign, "!="))
    return tn_jinja_bool(tn_jinja_equal(j, a, b) == (sign.at[0] == '='));
  if (tn_str_is(sign, "in")) return tn_jinja_bool(contains(j, b, a));
  if (tn_str_is(sign, "~")) return join_strings(j, tn_jinja_print(j, a), tn_jinja_print(j, b));
  if (tn_jinja_is_number(a) && tn_jinja_is_number(b)) return compute(j, sign, a.number, b.number);
  if (tn_str_is(sign, "+") && a.type == TN_JINJA_STRING) return join_strings(j, a.text, tn_jinja_as_string(j, b));
  if (tn_str_is(sign, "+") && a.type == b.type && tn_jinja_is_array(a)) return join_arrays(j, a, b);
  if (tn_str_is(sign, "*") && a.type == TN_JINJA_STRING) return repeat(j, a.text, tn_jinja_as_int(j, b));
  if (a.type <= TN_JINJA_NONE || b.type <= TN_JINJA_NONE)
    tn_jinja_misuse(j, a.type <= TN_JINJA_NONE ? a : b, "computed with");
  tn_jinja_refuse(j, "on other things than integers the operator ", sign);
}
