/* Pieces go through the steps depth first, so no list of them is ever built. */
#include "models/text/steps.h"

#include <ctype.h>
#include <stdlib.h>

tin_status tn_text_steps_add(tn_text_steps *steps, tn_text_step step, const tn_str *regex) {
  if (steps->count == TN_MOST_TEXT_STEPS)
    return tin_fail(TIN_ERR_UNSUPPORTED, "a sequence of over %d steps is not supported", TN_MOST_TEXT_STEPS);
  if (step.kind == TN_TEXT_CHARACTER_MAP) TN_TRY(tn_character_map_check(step.text));
  if (regex && !(step.pattern.code = tn_regex_compile(*regex))) return tin_error_kind();
  steps->at[steps->count++] = step;
  return TIN_OK;
}

tin_status tn_text_steps_add_split(tn_text_steps *steps, const char *regex, tn_split_behavior behavior) {
  tn_str source = tn_str_of(regex);
  return tn_text_steps_add(steps, (tn_text_step){TN_TEXT_SPLIT, .behavior = behavior}, &source);
}

tin_status tn_text_steps_add_replace(tn_text_steps *steps, const char *regex, const char *replacement) {
  tn_str source = tn_str_of(regex);
  return tn_text_steps_add(steps, (tn_text_step){TN_TEXT_REPLACE, tn_str_of(replacement)}, &source);
}

void tn_text_steps_free(tn_text_steps *steps) {
  while (steps->count) pcre2_code_free(steps->at[--steps->count].pattern.code);
}

void tn_text_scratch_close(tn_text_scratch *scratch) {
  tn_matcher_close(&scratch->matcher);
  for (int i = 0; i < TN_MOST_TEXT_STEPS; i++) tn_text_free(&scratch->outputs[i]);
}

/* Bytes as characters. The visible ones of Latin-1 stand for themselves, and the other 68 follow from U+0100. */

static int32_t spell_byte(uint8_t byte) {
  if (byte <= 0x20) return 0x100 + byte;
  if (byte >= 0x7f && byte <= 0xa0) return 0x121 + byte - 0x7f;
  return byte == 0xad ? 0x143 : byte;
}

static int read_byte(int32_t code) {
  int32_t byte = code < 0x100 ? code : code <= 0x120 ? code - 0x100 : code < 0x143 ? code - 0x121 + 0x7f : 0xad;
  return byte >= 0 && spell_byte((uint8_t)byte) == code ? byte : -1;
}

/* A token with any other character was added as plain text, and stays as it is. */
static void add_bytes_of(tn_text *result, tn_str token) {
  for (size_t at = 0; at < token.length; at = tn_utf8_next(token, at)) {
    if (read_byte(tn_utf8_code(token, at)) >= 0) continue;
    tn_str_add(result, token);
    return;
  }
  for (size_t at = 0; at < token.length; at = tn_utf8_next(token, at))
    tn_text_add_bytes(result, &(uint8_t){(uint8_t)read_byte(tn_utf8_code(token, at))}, 1);
}

int tn_fallback_byte(tn_str spelling) {
  if (spelling.length != 6 || !tn_str_starts(spelling, tn_str_of("<0x")) || spelling.at[5] != '>') return -1;
  bool is_hex = isxdigit((uint8_t)spelling.at[3]) && isxdigit((uint8_t)spelling.at[4]);
  return is_hex ? (int)strtol(spelling.at + 3, NULL, 16) : -1;
}

/* Rewriting. */

static void add_replaced(tn_text *result, const tn_text_step *step, tn_matcher *matcher, tn_str piece) {
  size_t done = 0;
  for (tn_occurrence match = {0}; tn_next_occurrence(matcher, &step->pattern, piece, &match); done = match.end) {
    tn_str_add(result, tn_str_part(piece, done, match.start));
    tn_str_add(result, step->text);
    if (step->kind != TN_TEXT_SURROUND) continue;
    tn_str_add(result, tn_str_part(piece, match.start, match.end));
    tn_str_add(result, step->text);
  }
  tn_str_add(result, tn_str_from(piece, done));
}

static void rewrite(tn_text *result, const tn_text_step *step, tn_matcher *matcher, tn_str piece) {
  tn_text_step_kind kind = step->kind;
  switch (kind) {
  case TN_TEXT_REPLACE:
  case TN_TEXT_SURROUND: add_replaced(result, step, matcher, piece); break;
  case TN_TEXT_PREPEND:
  case TN_TEXT_ENSURE_PREFIX:
    if (kind == TN_TEXT_PREPEND || !tn_str_starts(piece, step->text)) tn_str_add(result, step->text);
    tn_str_add(result, piece);
    break;
  case TN_TEXT_TOGGLE_PREFIX:
  case TN_TEXT_REMOVE_PREFIX:
    if (tn_str_starts(piece, step->text))
      piece = tn_str_from(piece, step->text.length);
    else if (kind == TN_TEXT_TOGGLE_PREFIX)
      tn_str_add(result, tn_str_of(" "));
    tn_str_add(result, piece);
    break;
  case TN_TEXT_NFD:
  case TN_TEXT_NFKD:
  case TN_TEXT_NFC:
  case TN_TEXT_NFKC:
    tn_add_normal_form(result, piece, kind == TN_TEXT_NFKD || kind == TN_TEXT_NFKC, kind >= TN_TEXT_NFC);
    break;
  case TN_TEXT_LOWER_CASE: tn_add_lower_case(result, piece); break;
  case TN_TEXT_CHARACTER_MAP: tn_character_map_apply(result, step->text, piece); break;
  case TN_TEXT_SPELL_BYTES:
    for (size_t i = 0; i < piece.length; i++) tn_utf8_add(result, spell_byte((uint8_t)piece.at[i]));
    break;
  case TN_TEXT_READ_BYTES: add_bytes_of(result, piece); break;
  case TN_TEXT_BYTE_FALLBACK:
    if (tn_fallback_byte(piece) < 0)
      tn_str_add(result, piece);
    else
      tn_text_add_bytes(result, &(uint8_t){(uint8_t)tn_fallback_byte(piece)}, 1);
    break;
  case TN_TEXT_SPLIT: break;
  }
}

/* Splitting. */

typedef struct step_run {
  const tn_text_steps *steps;
  tn_text_scratch *scratch;
  tn_piece_taker take;
  void *context;
} step_run;

static tin_status run_from(const step_run *run, int position, tn_str piece, int place);

/* A split under way. The piece is a series of stretches, each a match or a gap; `start` to `end` holds those that have
 * been joined and not yet passed on. */
typedef struct splitter {
  const step_run *run;
  int position, place;
  tn_str piece;
  size_t start, end;
  bool was_match;
} splitter;

static tin_status pass_on(splitter *s) {
  tn_str part = tn_str_part(s->piece, s->start, s->end);
  int place = s->start == 0 ? s->place : TN_PIECE_LATER;
  s->start = s->end;
  return run_from(s->run, s->position + 1, part, place);
}

static tin_status add_stretch(splitter *s, size_t end, bool is_match) {
  const tn_text_step *step = &s->run->steps->at[s->position];
  if (end == s->end && !is_match) return TIN_OK;
  is_match ^= step->is_inverted;
  bool joins = (step->behavior == TN_SPLIT_MERGED_WITH_PREVIOUS && is_match && !s->was_match) ||
               (step->behavior == TN_SPLIT_MERGED_WITH_NEXT && !is_match && s->was_match) ||
               (step->behavior == TN_SPLIT_CONTIGUOUS && is_match == s->was_match);
  if (!joins) TN_TRY(pass_on(s));
  s->end = end;
  s->was_match = is_match;
  if (is_match && step->behavior == TN_SPLIT_REMOVED) s->start = end;
  return TIN_OK;
}

static tin_status split(const step_run *run, int position, tn_str piece, int place) {
  splitter s = {run, position, place, piece};
  tn_matcher *matcher = &run->scratch->matcher;
  for (tn_occurrence match = {0}; tn_next_occurrence(matcher, &run->steps->at[position].pattern, piece, &match);) {
    TN_TRY(add_stretch(&s, match.start, false));
    TN_TRY(add_stretch(&s, match.end, true));
  }
  TN_TRY(matcher->status);
  TN_TRY(add_stretch(&s, piece.length, false));
  return pass_on(&s);
}

static tin_status run_from(const step_run *run, int position, tn_str piece, int place) {
  for (; piece.length && position < run->steps->count; position++) {
    const tn_text_step *step = &run->steps->at[position];
    if (step->kind == TN_TEXT_SPLIT) return split(run, position, piece, place);
    if (step->only && !(step->only & place)) continue;

    tn_text *output = &run->scratch->outputs[position];
    output->length = 0;
    rewrite(output, step, &run->scratch->matcher, piece);
    TN_TRY(output->failed ? TIN_ERR_MEMORY : run->scratch->matcher.status);
    piece = tn_str_in(output);
  }
  return piece.length ? run->take(run->context, piece) : TIN_OK;
}

tin_status tn_text_steps_run(const tn_text_steps *steps, tn_text_scratch *scratch, tn_str piece, int place,
                             tn_piece_taker take, void *context) {
  return run_from(&(step_run){steps, scratch, take, context}, 0, piece, place);
}

static tin_status append(void *result, tn_str piece) {
  tn_str_add(result, piece);
  return ((tn_text *)result)->failed ? TIN_ERR_MEMORY : TIN_OK;
}

tin_status tn_text_steps_rewrite(const tn_text_steps *steps, tn_text_scratch *scratch, tn_str piece, int place,
                                 tn_text *result) {
  return tn_text_steps_run(steps, scratch, piece, place, append, result);
}
