/* What every part of the API shares: errors, ownership, lists and options.
 *
 * Arguments are borrowed. A result belongs to the calling thread's innermost scope. A call that fails returns NULL or
 * a status and records a message; a call given NULL fails too and keeps the first message, so one check at the end of
 * a formula is enough. */
#ifndef TINSMITH_CORE_H
#define TINSMITH_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C++" {
#include <initializer_list>
}
#define TIN_API extern "C" __attribute__((visibility("default")))
#define TIN_ARRAY(type, ...) (std::initializer_list<type>{__VA_ARGS__}.begin())
#else
#define TIN_API __attribute__((visibility("default")))
#define TIN_ARRAY(type, ...) ((type[]){__VA_ARGS__})
#endif

#define TIN_VERSION "0.1.0"
#define TIN_MAX_RANK 24

typedef enum tin_status {
  TIN_OK,
  TIN_ERR_VALUE,       /* an argument is NULL, or shapes or values do not fit together */
  TIN_ERR_INDEX,       /* an axis or index is out of range */
  TIN_ERR_TYPE,        /* the op is not defined for this dtype */
  TIN_ERR_STATE,       /* the call is not allowed now, such as a read while capturing */
  TIN_ERR_MEMORY,      /* the host or a device is out of memory */
  TIN_ERR_IO,          /* a file cannot be opened, read or written */
  TIN_ERR_FORMAT,      /* a file is damaged or of another kind */
  TIN_ERR_COMPILE,     /* a kernel did not compile; the message has the compiler's */
  TIN_ERR_DEVICE,      /* a device is missing or its driver failed */
  TIN_ERR_UNSUPPORTED, /* the device or this build cannot do that */
  TIN_ERR_CALLBACK,    /* a function of the caller's failed */
} tin_status;

/** The kind of this thread's latest failure. */
TIN_API tin_status tin_error_kind(void);
/** The message of this thread's latest failure, valid until its next one. */
TIN_API const char *tin_error_message(void);
/** Forgets this thread's latest failure. */
TIN_API void tin_error_clear(void);
/** Records a failure and returns `kind`. For back ends and callbacks. */
TIN_API tin_status tin_fail(tin_status kind, const char *format, ...) __attribute__((format(printf, 2, 3)));

/** A position in the thread's stack of results. */
typedef size_t tin_scope;
/** Opens a scope, which owns every result made on this thread until it ends. */
TIN_API tin_scope tin_scope_begin(void);
/** Ends `scope` and those inside it, and frees the results that nobody retained. */
TIN_API void tin_scope_end(tin_scope scope);
/** Ends `scope`, hands `object` to the scope around it and returns it. */
TIN_API void *tin_scope_return(tin_scope scope, void *object);
/** Keeps a tensor or any other object of the library alive until tin_release, and returns it. */
TIN_API void *tin_retain(void *object);
/** Undoes one tin_retain. Does nothing for NULL. */
TIN_API void tin_release(void *object);

/** A size or offset: a plain integer, or the handle of a symbolic one. Equal dims compare equal with ==. Compute with
 *  the tin_dim_ functions wherever a dim may be symbolic. */
typedef int64_t tin_dim;

/** One number of any dtype: `f` for the float types, `i` for the rest (uint64 by its bits). */
typedef union tin_scalar {
  int64_t i;
  double f;
} tin_scalar;

/* A list is passed as two arguments, a pointer and a count. These spell both. */
#define TIN_LIST(type, ...) TIN_ARRAY(type, __VA_ARGS__), (int)(sizeof((type[]){__VA_ARGS__}) / sizeof(type))
#define TIN_INTS(...) TIN_LIST(const int64_t, __VA_ARGS__)
#define TIN_NO_INTS NULL, 0
#define TIN_ALL_AXES NULL, -1
#define TIN_KEEP_DIMS true
#define TIN_DROP_DIMS false
/* An integer argument that is left out, where the function says that it may be. */
#define TIN_NONE INT32_MIN

/** Reads the option `name` (DEBUG, JIT, TRAINING, ...) as the calling thread sees it. An option starts from the
 *  environment variable of its name. Fails with TIN_ERR_VALUE if there is no such option, or if that variable holds no
 *  value for it, and then so does opening a device. */
TIN_API tin_status tin_option_get(const char *name, int64_t *value);
/** Sets the option `name` for the whole process. Fails with TIN_ERR_VALUE if `value` is out of its range. */
TIN_API tin_status tin_option_set(const char *name, int64_t value);
/** Gives the calling thread a value of its own, which hides the process's. New threads start with none. */
TIN_API tin_status tin_option_set_for_thread(const char *name, int64_t value);
/** Has the calling thread see the process's value again. */
TIN_API tin_status tin_option_unset_for_thread(const char *name);
/** The name of option number `index`; NULL past the last. */
TIN_API const char *tin_option_name(int index);

#endif
