/* Links a shared object that lies in memory. dlopen would need a file on a mount that allows code, or else /proc.
 *
 * These objects are plain: they have no constructors and no thread-local data, and import only the functions below. */
#include "compiled/format.h"

#if defined(__linux__)
#include <elf.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>

typedef void any_function(void);

/* clang-format off */
#define IMPORT(name) {#name, (any_function *)(name)}
#define MATH(name) IMPORT(name), IMPORT(name##f)
static const struct {
  const char *name;
  any_function *function;
} imports[] = {
    IMPORT(memcpy), IMPORT(memmove), IMPORT(memset), IMPORT(memcmp),
    MATH(sqrt), MATH(floor), MATH(ceil), MATH(trunc), MATH(rint), MATH(nearbyint), MATH(round), MATH(fmod), MATH(fma),
    MATH(fmin), MATH(fmax), MATH(ldexp), MATH(exp), MATH(exp2), MATH(expm1), MATH(log), MATH(log2), MATH(log1p),
    MATH(sin), MATH(cos), MATH(sincos), MATH(tanh), MATH(erf), MATH(pow), MATH(atan2),
};
/* clang-format on */

enum { MOST_BYTES = 1 << 30, PACKED_RELOCATIONS = 36 /* DT_RELR, which older headers lack */ };

typedef struct linker {
  tn_image *image;
  Elf64_Ehdr header;
  const Elf64_Phdr *segments;
  uint64_t tags[PACKED_RELOCATIONS + 1]; /* the values in the dynamic section */
} linker;

static tin_status refuse(const char *fault) { return tin_fail(TIN_ERR_FORMAT, "its code cannot be linked: %s", fault); }

static bool lies_within(uint64_t offset, uint64_t bytes, size_t size) {
  return offset <= size && bytes <= size - offset;
}

/* The structures that `bytes` at `address` hold, or NULL if they are not in the image. */
static void *locate(const linker *l, uint64_t address, uint64_t bytes) {
  return address % 8 == 0 && lies_within(address, bytes, l->image->bytes) ? l->image->base + address : NULL;
}

tn_architecture tn_image_architecture(const void *object, size_t bytes) {
  const Elf64_Ehdr *header = object;
  if (bytes < sizeof *header || memcmp(header->e_ident, ELFMAG "\2\1", SELFMAG + 2) != 0) return TN_ANY_ARCHITECTURE;
  return header->e_machine == EM_X86_64 ? TN_X86_64 : header->e_machine == EM_AARCH64 ? TN_ARM64 : TN_ANY_ARCHITECTURE;
}

static tin_status copy_segments(linker *l, const char *object, size_t bytes) {
  if (tn_image_architecture(object, bytes) == TN_ANY_ARCHITECTURE) return refuse("it is for neither x86-64 nor arm64");
  memcpy(&l->header, object, sizeof l->header);
  if (l->header.e_phoff % 8 || !lies_within(l->header.e_phoff, l->header.e_phnum * sizeof(Elf64_Phdr), bytes))
    return refuse("its segments are missing");
  l->segments = (const Elf64_Phdr *)(object + l->header.e_phoff);
  size_t size = 0;
  for (const Elf64_Phdr *s = l->segments; s < l->segments + l->header.e_phnum; s++) {
    if (s->p_type == PT_TLS) return refuse("it has thread-local data");
    if (s->p_type != PT_LOAD) continue;
    if (!lies_within(s->p_offset, s->p_filesz, bytes) || s->p_filesz > s->p_memsz ||
        !lies_within(s->p_vaddr, s->p_memsz, MOST_BYTES))
      return refuse("a segment is out of bounds");
    size = TN_MAX(size, s->p_vaddr + s->p_memsz);
  }
  if (l->header.e_entry == 0 || l->header.e_entry >= size) return refuse("it has no entry point");
  char *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return tin_fail(TIN_ERR_MEMORY, "cannot map its code: %m");
  *l->image = (tn_image){base, size, (const tn_code *(*)(void))(base + l->header.e_entry)};
  for (const Elf64_Phdr *s = l->segments; s < l->segments + l->header.e_phnum; s++)
    if (s->p_type == PT_LOAD) memcpy(base + s->p_vaddr, object + s->p_offset, s->p_filesz);
  return TIN_OK;
}

static tin_status find_symbol(const linker *l, uint64_t number, uint64_t *address) {
  const Elf64_Sym *symbol = locate(l, l->tags[DT_SYMTAB] + number * sizeof *symbol, sizeof *symbol);
  if (!symbol || !lies_within(l->tags[DT_STRTAB], (uint64_t)symbol->st_name + 1, l->image->bytes))
    return refuse("a symbol is out of bounds");
  *address = (uintptr_t)l->image->base + symbol->st_value;
  if (symbol->st_shndx != SHN_UNDEF) return TIN_OK;
  size_t start = l->tags[DT_STRTAB] + symbol->st_name, room = l->image->bytes - start;
  const char *name = l->image->base + start;
  if (strnlen(name, room) == room) return refuse("a symbol is out of bounds");
  for (int i = 0; i < TN_COUNT(imports); i++) {
    *address = (uintptr_t)imports[i].function;
    if (strcmp(name, imports[i].name) == 0) return TIN_OK;
  }
  return tin_fail(TIN_ERR_FORMAT, "its code cannot be linked: it needs the function %.80s", name);
}

static tin_status relocate(const linker *l, uint64_t table, uint64_t bytes) {
  const Elf64_Rela *all = locate(l, table, bytes);
  if (!all) return refuse("its relocations are out of bounds");
  for (const Elf64_Rela *r = all; r < all + bytes / sizeof *r; r++) {
    uint64_t *place = locate(l, r->r_offset, sizeof *place), address = (uintptr_t)l->image->base;
    if (!place) return refuse("a relocation is out of bounds");
    switch (ELF64_R_TYPE(r->r_info)) {
    case R_X86_64_NONE: continue;
    case R_X86_64_RELATIVE:
    case R_AARCH64_RELATIVE: break;
    case R_X86_64_64:
    case R_X86_64_GLOB_DAT:
    case R_X86_64_JUMP_SLOT:
    case R_AARCH64_ABS64:
    case R_AARCH64_GLOB_DAT:
    case R_AARCH64_JUMP_SLOT: TN_TRY(find_symbol(l, ELF64_R_SYM(r->r_info), &address)); break;
    default: return refuse("it has a relocation of an unknown kind");
    }
    *place = address + (uint64_t)r->r_addend;
  }
  return TIN_OK;
}

static tin_status link_image(linker *l, const char *object, size_t bytes) {
  TN_TRY(copy_segments(l, object, bytes));
  for (const Elf64_Phdr *s = l->segments; s < l->segments + l->header.e_phnum; s++) {
    const Elf64_Dyn *entries = s->p_type == PT_DYNAMIC ? locate(l, s->p_vaddr, s->p_memsz) : NULL;
    for (size_t i = 0; entries && i < s->p_memsz / sizeof *entries && entries[i].d_tag != DT_NULL; i++)
      if ((uint64_t)entries[i].d_tag < TN_COUNT(l->tags)) l->tags[entries[i].d_tag] = entries[i].d_un.d_val;
  }
  if (l->tags[DT_INIT_ARRAY]) return refuse("it has constructors");
  if (l->tags[DT_REL] || l->tags[PACKED_RELOCATIONS]) return refuse("its relocations are packed");
  TN_TRY(relocate(l, l->tags[DT_RELA], l->tags[DT_RELASZ]));
  return relocate(l, l->tags[DT_JMPREL], l->tags[DT_PLTRELSZ]);
}

tin_status tn_image_check(const void *object, size_t bytes) {
  tn_image image = {0};
  tin_status status = link_image(&(linker){&image}, object, bytes);
  tn_image_unmap(&image);
  return status;
}

/* The code writes none of its own data, so no page stays writable. */
tin_status tn_image_map(tn_image *image, const void *object, size_t bytes) {
  TN_TRY(link_image(&(linker){image}, object, bytes));
  __builtin___clear_cache(image->base, image->base + image->bytes);
  if (mprotect(image->base, image->bytes, PROT_READ | PROT_EXEC) == 0) return TIN_OK;
  return tin_fail(TIN_ERR_UNSUPPORTED, "the system does not let this process make memory executable: %m");
}

void tn_image_unmap(tn_image *image) {
  if (image->base) munmap(image->base, image->bytes);
  *image = (tn_image){0};
}
#else
tn_architecture tn_image_architecture(const void *object, size_t bytes) {
  (void)object, (void)bytes;
  return TN_ANY_ARCHITECTURE;
}

tin_status tn_image_check(const void *object, size_t bytes) { return tn_image_map(NULL, object, bytes); }

tin_status tn_image_map(tn_image *image, const void *object, size_t bytes) {
  (void)image, (void)object, (void)bytes;
  return tin_fail(TIN_ERR_UNSUPPORTED, "compiled models are for Linux only");
}

void tn_image_unmap(tn_image *image) { (void)image; }
#endif
