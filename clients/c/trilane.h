/* trilane.h: the client of the Trilane inference daemon, for C99 and C++11 or later.
 * SPDX-License-Identifier: Apache-2.0
 *
 * Include it in any number of files. There is nothing to define and nothing to link. Files that
 * share handles must be built with the same release of it. It needs GCC or Clang, and 64-bit Linux.
 * docs/c.md is its manual.
 *
 *     trilane_connect(NULL, &client);
 *     trilane_model_open(client, "detector", NULL, &model);
 *     trilane_request_new(model, &request);
 *     memcpy(trilane_input(request, 0)->data, image, trilane_input(request, 0)->size);
 *     if (trilane_run(request)) fprintf(stderr, "%s\n", trilane_message());
 *     else use(trilane_output(request, 0)->data);
 *     trilane_close(client);
 *
 * Errors. A function that can fail returns a trilane_error, which is 0 on success. After a failure,
 * trilane_message() says why, and a handle that the function was to make is NULL. A NULL handle is
 * never dereferenced: the function fails, returns 0 or NULL, or does nothing.
 *
 * Threads. A client, with its models, buffers and requests, may be used by one thread at a time.
 * Different clients share nothing, so give each thread its own, or hold a mutex around your calls.
 * The exception is trilane_cancel. This header starts no thread and takes no lock.
 *
 * Signals. It installs no handler and raises no SIGPIPE, and a signal does not end a wait.
 *
 * fork and exec. A child cannot use its parent's client. It should call trilane_close, which
 * there only frees the child's copy, and may then connect anew. Every descriptor closes on exec.
 *
 * Names that begin with trl_ or TRL_ are private. */

#ifndef TRILANE_H
#define TRILANE_H

#if !defined(__linux__) || !defined(__LP64__) || !defined(__GNUC__) || \
    !(defined(__x86_64__) || defined(__aarch64__) || defined(__riscv))
#error "trilane.h needs GCC or Clang, and Linux on x86-64, AArch64 or 64-bit RISC-V."
#endif

#include <stddef.h>
#include <stdint.h>

#define TRL_API static inline __attribute__((unused))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct trilane_client trilane_client;   /* A connection to the daemon. */
typedef struct trilane_model trilane_model;     /* A model that is ready to run. */
typedef struct trilane_request trilane_request; /* A model's inputs and outputs, to run often. */
typedef struct trilane_buffer trilane_buffer;   /* Memory that is shared with the daemon. */

/* In place of a number of milliseconds, it means no limit. */
#define TRILANE_FOREVER (-1)

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum trilane_error {
    TRILANE_OK = 0,
    TRILANE_INVALID_ARGUMENT,   /* The call is wrong, or names a model that is not installed. */
    TRILANE_INVALID_DATA,       /* A tensor has the wrong type, shape, place or values. */
    TRILANE_INVALID_MODEL,      /* The file cannot be read, or is not a well-formed model. */
    TRILANE_NOT_SUPPORTED,      /* The device, the daemon or this client lacks something. */
    TRILANE_OPERATION_FAILED,   /* The model failed, or its worker died. The client still works. */
    TRILANE_RESOURCE_EXHAUSTED, /* A limit was reached. The message names it. */
    TRILANE_TIMEOUT,            /* The deadline passed before the work was done. */
    TRILANE_CANCELLED,          /* trilane_cancel ended the request. */
    TRILANE_UNAVAILABLE,        /* The daemon is absent, dead, frozen, stopping or talks nonsense.
                                   Close the client, and connect again. */
    TRILANE_PERMISSION_DENIED   /* This user may not use the daemon, a priority or a file. */
} trilane_error;

/* Returns why this thread's last failed call failed, or in a callback why its request did.
 * The text is never NULL, and lasts until the thread's next call that can fail. */
TRL_API const char *trilane_message(void);

/* Returns a constant name for the code, such as "timeout". */
TRL_API const char *trilane_error_name(trilane_error error);

/* ---- Clients --------------------------------------------------------------------------------- */

/* Start from all zeros, which are the defaults. Later releases may append fields. */
typedef struct trilane_client_options {
    const char *address; /* The directory of the daemon's sockets. By default $TRILANE_ADDRESS, or
                            else this user's own daemon, or else the machine's. */
    const char *name;    /* What `trilane top` calls this program. By default, its file's name. */
    double wait_ms;      /* How long to wait for a daemon to start. It may be TRILANE_FOREVER. */
    double patience_ms;  /* How long the daemon may show no sign of life, while it owes an answer,
                            before it counts as frozen. By default 10,000. */
} trilane_client_options;

/* Connects to a daemon. `options` may be NULL. */
TRL_API trilane_error trilane_connect(const trilane_client_options *options,
                                      trilane_client **client);

/* Disconnects without waiting, and frees the client with all its models, requests and buffers.
 * Open requests are cancelled, and their callbacks are not called. If a callback calls this,
 * trilane_dispatch then returns TRILANE_OK, and the client is gone. */
TRL_API void trilane_close(trilane_client *client);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum trilane_dtype {
    TRILANE_BOOL = 1, /* One byte, 0 or 1. */
    TRILANE_INT8,
    TRILANE_INT16,
    TRILANE_INT32,
    TRILANE_INT64,
    TRILANE_UINT8,
    TRILANE_UINT16,
    TRILANE_UINT32,
    TRILANE_UINT64,
    TRILANE_FLOAT16,
    TRILANE_FLOAT32,
    TRILANE_FLOAT64,
    TRILANE_COMPLEX64,
    TRILANE_COMPLEX128
} trilane_dtype;

#define TRILANE_MAX_RANK 32
#define TRILANE_DYNAMIC (-1) /* A dimension or a rank that the model leaves open. */

/* An input or an output, of a model or of a request. Later releases may append fields. */
typedef struct trilane_tensor {
    const char *name;
    trilane_dtype dtype;
    int rank;
    int64_t shape[TRILANE_MAX_RANK];
    size_t size;        /* In bytes. It is 0 if anything in the shape is TRILANE_DYNAMIC. */
    void *data;         /* The elements, contiguous and in C order. A model's tensors have NULL. */
    const char *layout; /* Such as "NCHW" or "NHWC" for an image, and otherwise "". */
    double scale;       /* If it is not 0, a real value is scale * (element - zero_point). */
    int64_t zero_point;
} trilane_tensor;

/* Return an element's bytes, and a constant name such as "float32". */
TRL_API size_t trilane_dtype_size(trilane_dtype dtype);
TRL_API const char *trilane_dtype_name(trilane_dtype dtype);

/* ---- Models ---------------------------------------------------------------------------------- */

/* A request suspends running requests of any lower priority, if it needs their cores. */
typedef enum trilane_priority { TRILANE_LOW = -1, TRILANE_MID, TRILANE_HIGH } trilane_priority;

/* Start from all zeros, which are the defaults. Later releases may append fields. */
typedef struct trilane_model_options {
    trilane_priority priority; /* That of its requests, whose workers load it ahead of them. */
    unsigned max_cores;        /* The most cores that its requests hold at once. By default, all. */
    double load_timeout_ms;    /* How long to wait until it is ready. By default, for ever. */
    const char *device;        /* Of a loaded model: see `trilane devices`. By default "auto". */
    const char *signature;     /* Of a loaded TFLite model. By default, its first subgraph. */
    unsigned max_batch;        /* Above 1, it says that rows along the first axis are independent.
                                  Queued requests are then joined, up to so many rows. */
} trilane_model_options;

/* Each of these waits until the model is ready, and `options` may be NULL. The first opens a model
 * that is installed in the daemon. The second loads an ONNX, TFLite or compiled file, with any
 * external data in its folder. The third loads a copy of such a file's bytes. */
TRL_API trilane_error trilane_model_open(trilane_client *client, const char *name,
                                         const trilane_model_options *options,
                                         trilane_model **model);
TRL_API trilane_error trilane_model_load(trilane_client *client, const char *path,
                                         const trilane_model_options *options,
                                         trilane_model **model);
TRL_API trilane_error trilane_model_load_bytes(trilane_client *client, const void *bytes,
                                               size_t size, const trilane_model_options *options,
                                               trilane_model **model);

/* Gives up the handle. The model stays loaded until its last request has been freed too. */
TRL_API void trilane_model_free(trilane_model *model);

/* Describe a model, for as long as it lives. An index past the last tensor gives NULL. */
TRL_API size_t trilane_model_input_count(const trilane_model *model);
TRL_API size_t trilane_model_output_count(const trilane_model *model);
TRL_API const trilane_tensor *trilane_model_input(const trilane_model *model, size_t index);
TRL_API const trilane_tensor *trilane_model_output(const trilane_model *model, size_t index);
TRL_API const char *trilane_model_device(const trilane_model *model);

/* ---- Requests -------------------------------------------------------------------------------- */

/* A request is *open* from trilane_run until that returns, or from trilane_submit until its
 * callback begins. Meanwhile, leave its tensors' memory alone; calls that would change it fail. */

/* Makes a request, with zeroed shared memory of its own for the inputs and outputs. */
TRL_API trilane_error trilane_request_new(trilane_model *model, trilane_request **request);

/* Frees a request. If it is open, this cancels it and waits for its end, without its callback. */
TRL_API void trilane_request_free(trilane_request *request);

/* Returns an input, whose `data` you fill. It keeps its contents from run to run. The result is
 * NULL if there is no such input, or if it is dynamic and has yet to be given a shape. */
TRL_API const trilane_tensor *trilane_input(const trilane_request *request, size_t index);

/* Gives an input a shape that the model takes. `dtype` must be the input's own. If the input
 * outgrows the request's memory, its `data` moves and its contents are lost. */
TRL_API trilane_error trilane_shape_input(trilane_request *request, size_t index,
                                          trilane_dtype dtype, int rank, const int64_t *shape);

/* Returns an output, with the shape that it turned out to have. The result is NULL if there is no
 * such output, or unless the last run succeeded. Ask again after each run, since `data` can move:
 * it lasts until the request is run again, has an output bound, or is freed. */
TRL_API const trilane_tensor *trilane_output(const trilane_request *request, size_t index);

/* Whether the caller sleeps in the kernel while it waits, or stays awake and checks. */
typedef enum trilane_notimode { TRILANE_INTERRUPT, TRILANE_POLLING } trilane_notimode;

/* Set how later runs are served. The defaults are the model's priority, 3000 ms and
 * TRILANE_INTERRUPT. A timeout is above 0 or TRILANE_FOREVER, and includes the time in a queue. */
TRL_API trilane_error trilane_set_priority(trilane_request *request, trilane_priority priority);
TRL_API trilane_error trilane_set_timeout(trilane_request *request, double timeout_ms);
TRL_API trilane_error trilane_set_notimode(trilane_request *request, trilane_notimode notimode);

/* Runs a request, and waits for its end. It calls no callback and never calls malloc. It maps
 * memory only when an unbound output of dynamic size has outgrown the room that it had. */
TRL_API trilane_error trilane_run(trilane_request *request);

/* It may call any function of this header, and must return: no exception, and no longjmp. */
typedef void trilane_callback(trilane_request *request, trilane_error error, void *context);

/* Starts a request. If this succeeds, trilane_dispatch calls the callback exactly once. */
TRL_API trilane_error trilane_submit(trilane_request *request, trilane_callback *callback,
                                     void *context);

/* Calls the callbacks of the requests that have ended. If there are none, it waits up to `wait_ms`
 * for one; with TRILANE_FOREVER it waits only if a request is open. Once the daemon is lost, it
 * calls every callback that remains, and returns TRILANE_UNAVAILABLE. */
TRL_API trilane_error trilane_dispatch(trilane_client *client, double wait_ms);

/* Returns a descriptor for your own poll, select or epoll. When it is readable, call
 * trilane_dispatch(client, 0). It is the same for the client's life. Do not read or close it. */
TRL_API int trilane_fd(const trilane_client *client);

/* Ends an open request with TRILANE_CANCELLED, unless it ends first. It does not wait for that,
 * and does nothing to a request that is not open. Any thread or signal handler may call this at
 * any time, as long as the request has not been freed. */
TRL_API void trilane_cancel(trilane_request *request);

/* Where the time of a request's last run went. Later releases may append fields. */
typedef struct trilane_timings {
    double queue_ms, run_ms, paused_ms;
    unsigned preemptions; /* How often it was suspended. */
    unsigned cores;       /* The most that it held at once, which is 0 on an accelerator. */
    unsigned batch_size;  /* How many requests ran together. run_ms is that of them all. */
} trilane_timings;

TRL_API const trilane_timings *trilane_request_timings(const trilane_request *request);

/* ---- Buffers --------------------------------------------------------------------------------- */

/* A buffer lets requests share a tensor without a copy, as when one's output is another's input. */

/* Makes a zeroed buffer, which starts at a page. */
TRL_API trilane_error trilane_buffer_new(trilane_client *client, size_t size,
                                         trilane_buffer **buffer);

/* Gives up the handle. The memory stays until no request has it bound. */
TRL_API void trilane_buffer_free(trilane_buffer *buffer);

TRL_API void *trilane_buffer_data(const trilane_buffer *buffer);
TRL_API size_t trilane_buffer_size(const trilane_buffer *buffer);

/* Put a tensor in a buffer for all later runs, or with NULL back in the request's own memory.
 * `offset` is a multiple of an element's size. A run whose output needs more than `size` bytes
 * fails with TRILANE_INVALID_DATA. Neither function allocates, unless `buffer` is NULL. */
TRL_API trilane_error trilane_bind_input(trilane_request *request, size_t index,
                                         trilane_buffer *buffer, size_t offset);
TRL_API trilane_error trilane_bind_output(trilane_request *request, size_t index,
                                          trilane_buffer *buffer, size_t offset, size_t size);

#ifdef __cplusplus
}
#endif

/* =================================================================================================
 * The implementation, of docs/protocol.md. Each part uses only those above it: the system, text
 * and errors, msgpack, the objects, answers, sending and waiting, and then the public functions.
 * ============================================================================================== */

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#pragma GCC diagnostic push
#ifndef TRL_WARN_OF_SHADOWS /* The program may have a global with the name of any local here. */
#pragma GCC diagnostic ignored "-Wshadow"
#endif
#ifdef __cplusplus
#pragma GCC diagnostic ignored "-Wold-style-cast" /* C has no other kind, and no nullptr. */
#pragma GCC diagnostic ignored "-Wzero-as-null-pointer-constant"
extern "C" {
#endif

/* ---- The system ------------------------------------------------------------------------------ */

/* Under -std=c99, libc hides these unless a feature macro came before the program's first
 * #include, which a header cannot arrange. So they are declared here under other names. */
extern long trl_syscall(long, ...) __asm__("syscall");
extern int trl_clock_gettime(int, void *) __asm__("clock_gettime");
extern int trl_ppoll(struct pollfd *, nfds_t, const void *, const void *) __asm__("ppoll");
extern char *trl_realpath(const char *, char *) __asm__("realpath");
extern char *trl_program_name __asm__("program_invocation_short_name");

#define TRL_O_CLOEXEC 02000000
#define TRL_CLOCK_MONOTONIC 1
#define TRL_TIMER_ABSTIME 1L
#define TRL_SO_PEERCRED 17
#define TRL_SO_RCVTIMEO 20
#define TRL_AT_FDCWD (-100L)
#define TRL_AT_SYMLINK_NOFOLLOW 0x100L
#define TRL_MFD_CLOEXEC_AND_SEALING 3L
#define TRL_F_ADD_SEALS 1033
#define TRL_F_GET_SEALS 1034
#define TRL_FIXED 6   /* F_SEAL_SHRINK and F_SEAL_GROW */
#define TRL_FROZEN 14 /* and F_SEAL_WRITE */
#define TRL_PATH_BYTES 4096

#define TRL_NEVER INT64_MAX /* Times are nanoseconds on CLOCK_MONOTONIC. */
#define TRL_RETRY_NS 20000000

static inline int64_t trl_now(void) {
    long time_spec[2] = {0, 0};
    trl_clock_gettime(TRL_CLOCK_MONOTONIC, time_spec);
    return time_spec[0] * 1000000000 + time_spec[1];
}

/* Converts a caller's milliseconds. The result is -1 if they are negative or NaN. */
static inline int64_t trl_nanoseconds(double ms) {
    if (ms >= 1e12 || (ms >= TRILANE_FOREVER && ms <= TRILANE_FOREVER)) return TRL_NEVER;
    return ms >= 0 ? (int64_t)(ms * 1e6) + (ms > 0) : -1;
}

static inline int64_t trl_after(int64_t span) {
    return span == TRL_NEVER ? TRL_NEVER : trl_now() + span;
}

/* Polls until that time at most. A signal may end it sooner. */
static inline int trl_poll(struct pollfd *watched, nfds_t count, int64_t until) {
    int64_t span = until ? until - trl_now() : 0;
    if (span < 0) span = 0;
    long time_spec[2] = {span / 1000000000, span % 1000000000};
    return trl_ppoll(watched, count, time_spec, NULL);
}

static inline void trl_close_fd(int fd) {
    if (fd >= 0) close(fd);
}

static inline int trl_lstat(const char *path, struct stat *found) {
    memset(found, 0, sizeof *found);
    return (int)trl_syscall(SYS_newfstatat, TRL_AT_FDCWD, path, found, TRL_AT_SYMLINK_NOFOLLOW);
}

static inline int trl_memfd(const char *name) {
    return (int)trl_syscall(SYS_memfd_create, name, TRL_MFD_CLOEXEC_AND_SEALING);
}

/* Makes zeroed memory whose size can never change. Returns its descriptor, or -1 and errno. */
static inline int trl_fixed_memfd(const char *name, size_t size) {
    int fd = trl_memfd(name), cause;
    long failed;
    if (fd < 0) return -1;
    do failed = trl_syscall(SYS_ftruncate, (long)fd, size);
    while (failed && errno == EINTR);
    if (!failed && !fcntl(fd, TRL_F_ADD_SEALS, TRL_FIXED)) return fd;
    cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static inline size_t trl_aligned(size_t size) { return (size + 63) / 64 * 64; }

/* ---- Text and errors ------------------------------------------------------------------------- */

#define TRL_MESSAGE_BYTES 1024
#define TRL_NAME_CHARS 128
#define TRL_NAME_BYTES (4 * TRL_NAME_CHARS + 1)
#define TRL_PRINTF(at) __attribute__((format(printf, at, at + 1)))

/* The header's only variable. It is weak, so that all files of a program share it. */
extern __thread char trl_message[TRL_MESSAGE_BYTES];
__attribute__((weak)) __thread char trl_message[TRL_MESSAGE_BYTES];

typedef struct trl_text { /* It has no NUL at its end. */
    const char *bytes;
    size_t size;
} trl_text;

static inline trl_text trl_text_of(const char *string) {
    trl_text text = {string, strlen(string)};
    return text;
}

static inline int trl_equals(trl_text text, const char *string) {
    return text.size == strlen(string) && !memcmp(text.bytes, string, text.size);
}

/* Returns the bytes of the first character, or 0 if that is not well-formed UTF-8. */
static inline size_t trl_character(trl_text text) {
    const unsigned char *at = (const unsigned char *)text.bytes;
    size_t size = *at < 0x80 ? 1 : *at < 0xc2 ? 0 : *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : 4;
    if (size < 2) return size;
    if (size > text.size || *at > 0xf4) return 0;
    if (at[1] < (*at == 0xe0 ? 0xa0 : *at == 0xf0 ? 0x90 : 0x80)) return 0;
    if (at[1] > (*at == 0xed ? 0x9f : *at == 0xf4 ? 0x8f : 0xbf)) return 0;
    for (size_t i = 2; i < size; i++)
        if ((at[i] & 0xc0) != 0x80) return 0;
    return size;
}

/* Copies whole characters, with '?' for each bad byte, and returns whether nothing was changed. */
static inline int trl_copy_text(char *to, size_t room, size_t max_chars, trl_text text) {
    int is_exact = 1;
    for (; text.size && max_chars; max_chars--) {
        size_t size = trl_character(text), taken = size ? size : 1;
        if (taken >= room) break;
        if (size) memcpy(to, text.bytes, size);
        else *to = '?', is_exact = 0;
        to += taken, room -= taken, text.bytes += taken, text.size -= taken;
    }
    *to = 0;
    return is_exact && !text.size;
}

/* Writes a message that is safe to print, whatever a file or the daemon put in its arguments.
 * One of those may be the message that it replaces. */
__attribute__((format(printf, 2, 0)))
static inline void trl_write_message(char *to, const char *format, va_list arguments) {
    char whole[TRL_MESSAGE_BYTES + 4];
    vsnprintf(whole, sizeof whole, format, arguments);
    for (char *at = whole; *at; at++)
        if ((unsigned char)*at < ' ' || *at == 0x7f) *at = ' ';
    trl_copy_text(to, TRL_MESSAGE_BYTES, TRL_MESSAGE_BYTES, trl_text_of(whole));
}

TRL_PRINTF(2) static inline void trl_say(char *to, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    trl_write_message(to, format, arguments);
    va_end(arguments);
}

/* A macro, so that compilers and analysers see which code it gives. */
#define TRL_FAIL(error, ...) (trl_say(trl_message, __VA_ARGS__), (error))

/* Writes a path, and returns whether it fits. */
TRL_PRINTF(3) static inline int trl_path(char *to, size_t room, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(to, room, format, arguments);
    va_end(arguments);
    return size >= 0 && (size_t)size < room;
}

static inline trilane_error trl_system_failure(const char *what) {
    return TRL_FAIL(TRILANE_RESOURCE_EXHAUSTED, "cannot %s: %s.", what, strerror(errno));
}

static inline trilane_error trl_missing(const char *what) {
    return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "the %s is NULL.", what);
}

TRL_API const char *trilane_message(void) { return trl_message; }

TRL_API const char *trilane_error_name(trilane_error error) {
    static const char *const names[] = {
        "ok", "invalid_argument", "invalid_data", "invalid_model", "not_supported",
        "operation_failed", "resource_exhausted", "timeout", "cancelled", "unavailable",
        "permission_denied"};
    return (size_t)error < sizeof names / sizeof *names ? names[error] : "unknown";
}

TRL_API size_t trilane_dtype_size(trilane_dtype dtype) {
    static const unsigned char sizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 8, 16};
    return (size_t)dtype < sizeof sizes ? sizes[dtype] : 0;
}

TRL_API const char *trilane_dtype_name(trilane_dtype dtype) {
    static const char *const names[] = {
        "unknown", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
        "float16", "float32", "float64", "complex64", "complex128"};
    return names[trilane_dtype_size(dtype) ? (int)dtype : 0];
}

/* ---- msgpack --------------------------------------------------------------------------------- */

/* A writer counts on past its room, so one check at the end finds a message that is too long. */
typedef struct trl_writer {
    unsigned char *bytes;
    size_t size, room;
} trl_writer;

static inline void trl_put(trl_writer *out, const void *bytes, size_t size) {
    if (out->size <= out->room && size <= out->room - out->size)
        memcpy(out->bytes + out->size, bytes, size);
    out->size += size;
}

/* Writes a tag, and then `width` bytes of a number. */
static inline void trl_put_tag(trl_writer *out, uint64_t tag, uint64_t number, unsigned width) {
    unsigned char bytes[9] = {(unsigned char)tag};
    for (unsigned i = 0; i < width; i++) bytes[width - i] = (unsigned char)(number >> 8 * i);
    trl_put(out, bytes, width + 1);
}

static inline void trl_put_nil(trl_writer *out) { trl_put_tag(out, 0xc0, 0, 0); }

static inline void trl_put_bool(trl_writer *out, int is_true) {
    trl_put_tag(out, is_true ? 0xc3 : 0xc2, 0, 0);
}

static inline void trl_put_count(trl_writer *out, uint64_t number) {
    if (number < 128) trl_put_tag(out, number, 0, 0);
    else if (number <= UINT32_MAX) trl_put_tag(out, 0xce, number, 4);
    else trl_put_tag(out, 0xcf, number, 8);
}

static inline void trl_put_seconds(trl_writer *out, int64_t nanoseconds) {
    double seconds = (double)nanoseconds / 1e9;
    uint64_t bits;
    memcpy(&bits, &seconds, sizeof bits);
    trl_put_tag(out, 0xcb, bits, 8);
}

static inline void trl_put_array(trl_writer *out, size_t count) {
    if (count < 16) trl_put_tag(out, 0x90 + count, 0, 0);
    else trl_put_tag(out, 0xdd, count, 4);
}

static inline void trl_put_text(trl_writer *out, trl_text text) {
    if (text.size < 32) trl_put_tag(out, 0xa0 + text.size, 0, 0);
    else trl_put_tag(out, 0xdb, text.size, 4);
    trl_put(out, text.bytes, text.size);
}

static inline void trl_put_string(trl_writer *out, const char *string) {
    trl_put_text(out, trl_text_of(string));
}

static inline trl_writer trl_begin(unsigned char *bytes, size_t room, const char *name,
                                   size_t fields) {
    trl_writer out = {bytes, 0, room};
    trl_put_array(&out, fields + 1);
    trl_put_string(&out, name);
    return out;
}

/* A reader that has met something wrong is bad for good, and gives only zeros. So one check at the
 * end finds a damaged message. */
typedef struct trl_reader {
    const unsigned char *at, *end;
    int is_bad;
} trl_reader;

typedef enum trl_kind { TRL_OTHER, TRL_INTEGER, TRL_REAL, TRL_STRING, TRL_ARRAY } trl_kind;

typedef struct trl_value {
    trl_kind kind;
    int64_t integer;
    double real;
    trl_text text;
    size_t children; /* How many of the values that follow belong to this one. */
} trl_value;

static inline int trl_expect(trl_reader *in, int holds) {
    if (!holds) in->is_bad = 1, in->at = in->end;
    return !in->is_bad;
}

static inline uint64_t trl_take_number(trl_reader *in, size_t width) {
    uint64_t number = 0;
    if (trl_expect(in, width <= (size_t)(in->end - in->at)))
        while (width--) number = number << 8 | *in->at++;
    return number;
}

static inline trl_text trl_take_bytes(trl_reader *in, size_t size) {
    trl_text text = {"", 0};
    if (trl_expect(in, size <= (size_t)(in->end - in->at)))
        text.bytes = (const char *)in->at, text.size = size, in->at += size;
    return text;
}

static inline double trl_take_real(trl_reader *in, size_t width) {
    uint64_t bits = trl_take_number(in, width);
    uint32_t half = (uint32_t)bits;
    double wide;
    float narrow;
    memcpy(&wide, &bits, sizeof wide);
    memcpy(&narrow, &half, sizeof narrow);
    return width == 8 ? wide : (double)narrow;
}

static inline trl_value trl_next(trl_reader *in) {
    trl_value value = {TRL_OTHER, 0, 0, {"", 0}, 0};
    size_t tag = trl_take_number(in, 1), one = 1;
    if (tag < 0x80 || tag >= 0xe0) {
        value.kind = TRL_INTEGER, value.integer = (int64_t)tag - (tag < 0x80 ? 0 : 256);
    } else if (tag >= 0xcc && tag <= 0xd3) {
        size_t width = one << (tag & 3);
        uint64_t bits = trl_take_number(in, width), sign = tag < 0xd0 ? 0 : one << (8 * width - 1);
        value.kind = TRL_INTEGER, value.integer = (int64_t)((bits ^ sign) - sign);
    } else if (tag == 0xca || tag == 0xcb) {
        value.kind = TRL_REAL, value.real = trl_take_real(in, tag == 0xca ? 4 : 8);
    } else if ((tag & 0xe0) == 0xa0 || (tag >= 0xd9 && tag <= 0xdb)) {
        size_t size = tag < 0xc0 ? tag & 31 : trl_take_number(in, one << (tag - 0xd9));
        value.kind = TRL_STRING, value.text = trl_take_bytes(in, size);
    } else if (tag < 0xa0 || tag >= 0xdc) { /* An array or a map. */
        size_t count = tag < 0xa0 ? tag & 15 : trl_take_number(in, tag & 1 ? 4 : 2);
        int is_map = tag < 0x90 || tag >= 0xde;
        if (trl_expect(in, count <= (size_t)(in->end - in->at)))
            value.kind = is_map ? TRL_OTHER : TRL_ARRAY, value.children = count << is_map;
    } else if (tag >= 0xd4) { /* An extension of fixed size. */
        trl_take_bytes(in, 1 + (one << (tag - 0xd4)));
    } else if (tag >= 0xc4) { /* Bytes, or an extension. */
        trl_take_bytes(in, trl_take_number(in, one << (tag - 0xc4) % 3) + (tag >= 0xc7));
    } else {
        trl_expect(in, tag != 0xc1);
    }
    return value;
}

static inline void trl_skip(trl_reader *in, size_t count) {
    while (count && !in->is_bad) count += trl_next(in).children - 1;
}

static inline int trl_skip_nil(trl_reader *in) {
    int is_nil = in->at < in->end && *in->at == 0xc0;
    in->at += is_nil;
    return is_nil;
}

static inline int64_t trl_get_integer(trl_reader *in, int64_t least, int64_t most) {
    trl_value value = trl_next(in);
    int fits = value.kind == TRL_INTEGER && value.integer >= least && value.integer <= most;
    return trl_expect(in, fits) ? value.integer : 0;
}

static inline size_t trl_get_count(trl_reader *in) {
    return (size_t)trl_get_integer(in, 0, INT64_MAX);
}

static inline double trl_get_real(trl_reader *in) {
    trl_value value = trl_next(in);
    trl_expect(in, value.kind == TRL_REAL || value.kind == TRL_INTEGER);
    return value.kind == TRL_REAL ? value.real : (double)value.integer;
}

static inline trl_text trl_get_text(trl_reader *in) {
    trl_value value = trl_next(in);
    trl_expect(in, value.kind == TRL_STRING);
    return value.text;
}

/* Begins an array of at least `known` values, and returns how many more it has. */
static inline size_t trl_get_array(trl_reader *in, size_t known) {
    trl_value value = trl_next(in);
    int fits = value.kind == TRL_ARRAY && value.children >= known;
    return trl_expect(in, fits) ? value.children - known : 0;
}

/* ---- The objects ----------------------------------------------------------------------------- */

#define TRL_PACKET_BYTES 131072
#define TRL_TOKEN_BYTES 16
#define TRL_MAX_TENSORS 1024
#define TRL_BARE_TENSORS 32 /* The most inputs, and outputs, of a model that declares none. */
#define TRL_MAX_BYTES ((size_t)1 << 48) /* No sum of a request's sizes can overflow below this. */
#define TRL_FIRST_ROOM 4096             /* For an output of dynamic size. */
#define TRL_TICKS 5                     /* The patience has so many. See trl_watch. */
#define TRL_GRACE_NS 10000000000        /* For an outcome, after its deadline or its `cancel`. */

typedef struct trl_link { /* A ring, whose head has no owner. */
    struct trl_link *previous, *next;
    void *owner;
} trl_link;

typedef struct trl_segment { /* Memory that is mapped here. Its id is 0 unless it is attached. */
    uint64_t id;
    char *data;
    size_t size;
} trl_segment;

typedef struct trl_place {
    const trl_segment *segment;
    size_t offset, room;
} trl_place;

typedef struct trl_port { /* One of a request's inputs or outputs. */
    trilane_tensor tensor;
    trl_place home;    /* In the request's block, or once it has outgrown that, in `grown`. */
    trl_place binding; /* In `buffer`. It is used in place of `home` while there is one. */
    trl_segment grown;
    trilane_buffer *buffer;
} trl_port;

typedef enum trl_spin { TRL_SLEEP, TRL_SPIN_IF_ALONE, TRL_SPIN } trl_spin;

struct trilane_client {
    int lifeline, direct; /* They stay open until trilane_close, for trilane_cancel's sake. */
    int poller, timer;    /* trilane_fd's epoll, of those two and of the timer. */
    pid_t pid;
    char address[108];
    uint64_t last_id; /* Segments, models and requests share one series. */

    size_t is_welcome, max_memory, max_segments, max_model, max_message;
    int has_max_cores, has_signature, has_max_batch;
    size_t memory, segments;

    trl_link models, buffers, requests;
    trl_link open, ended; /* Requests that await their outcome, and then their callback. */
    size_t ended_count, spinners[3];
    int dispatching, is_closed;

    uint64_t query, last_abandoned, probe; /* The ids of models that were asked for. */
    unsigned char *answer;                 /* A copy of the packet that answers `query`. */
    size_t answer_size;

    int64_t tick, next_tick, timer_at;
    int silent_ticks;

    int is_lost, has_reason;
    trilane_error refusal; /* The code of the daemon's farewell. */
    char reason[TRL_MESSAGE_BYTES];

    unsigned char incoming[TRL_PACKET_BYTES], outgoing[TRL_PACKET_BYTES];
};

struct trilane_model {
    trl_link link;
    trilane_client *client;
    uint64_t id;
    size_t users, input_count, output_count;
    trilane_priority priority;
    const char *device;
    trilane_tensor *tensors; /* The inputs, and then the outputs. */
    char *strings;
};

struct trilane_buffer {
    trl_link link;
    trilane_client *client;
    size_t users;
    trl_segment segment;
};

struct trilane_request {
    trl_link link, queue;
    trilane_client *client;
    trilane_model *model;
    trl_segment block, spill;
    trl_port *inputs, *outputs;
    size_t max_inputs, max_outputs;
    size_t input_count, output_count; /* The second is 0 unless the run succeeded. */

    trilane_priority priority;
    trilane_notimode notimode;
    int64_t timeout;

    uint64_t id, cancelled_id; /* Atomic. `id` is 0 unless an outcome is awaited. */
    int64_t deadline;
    trl_spin spin;
    size_t has_ended;
    trilane_callback *callback;
    void *context;
    trilane_error error;
    trilane_timings timings;
    char message[TRL_MESSAGE_BYTES];
};

#define TRL_LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_SEQ_CST)
#define TRL_STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_SEQ_CST)

static inline void trl_link_init(trl_link *item, void *owner) {
    item->previous = item->next = item, item->owner = owner;
}

static inline void trl_append(trl_link *head, trl_link *item) {
    item->previous = head->previous, item->next = head;
    head->previous->next = item, head->previous = item;
}

static inline void trl_remove(trl_link *item) {
    item->previous->next = item->next, item->next->previous = item->previous;
    item->previous = item->next = item;
}

static inline int trl_is_linked(const trl_link *item) { return item->next != item; }

static inline const trl_place *trl_place_of(const trl_port *port) {
    return port->buffer ? &port->binding : &port->home;
}

static inline void trl_point(trl_port *port) {
    port->tensor.data = trl_place_of(port)->segment->data + trl_place_of(port)->offset;
}

static inline void trl_unmap(trl_segment *segment) {
    if (segment->data) munmap(segment->data, segment->size);
    memset(segment, 0, sizeof *segment);
}

/* Sets a tensor's size. Returns false, with a size of 0, if its shape is dynamic or absurd. */
static inline int trl_measure(trilane_tensor *tensor) {
    size_t size = trilane_dtype_size(tensor->dtype);
    int is_empty = 0, is_huge = 0;
    tensor->size = 0;
    if (tensor->rank < 0 || !size) return 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        size_t length = (size_t)tensor->shape[axis];
        if (length > TRL_MAX_BYTES) return 0;
        is_empty |= !length;
        is_huge |= __builtin_mul_overflow(size, length, &size) || size > TRL_MAX_BYTES;
    }
    if (is_huge && !is_empty) return 0;
    tensor->size = size;
    return 1;
}

/* ---- Answers. Nothing in this part sends, waits or calls back. ------------------------------- */

/* Records why the connection is ending, unless that is known. trl_lose must follow. */
TRL_PRINTF(2) static inline void trl_blame(trilane_client *client, const char *format, ...) {
    va_list arguments;
    if (client->has_reason) return;
    client->has_reason = 1;
    va_start(arguments, format);
    trl_write_message(client->reason, format, arguments);
    va_end(arguments);
}

static inline void trl_blame_damage(trilane_client *client) {
    trl_blame(client, "the daemon at %s sent a malformed message.", client->address);
}

static inline trilane_error trl_get_failure(trl_reader *in, char *message) {
    size_t more = trl_get_array(in, 2);
    trl_text code = trl_get_text(in), text = trl_get_text(in);
    trl_skip(in, more);
    trl_say(message, "%.*s", (int)text.size, text.bytes);
    for (int known = TRILANE_INVALID_ARGUMENT; known <= TRILANE_PERMISSION_DENIED; known++)
        if (trl_equals(code, trilane_error_name((trilane_error)known))) return (trilane_error)known;
    return TRILANE_OPERATION_FAILED;
}

/* Returns 0 for a type that this client lacks. */
static inline trilane_dtype trl_get_dtype(trl_reader *in) {
    trl_text name = trl_get_text(in);
    int dtype = TRILANE_COMPLEX128;
    while (dtype && !trl_equals(name, trilane_dtype_name((trilane_dtype)dtype))) dtype--;
    return (trilane_dtype)dtype;
}

/* Reads a shape, and returns false if it has more dimensions than a tensor holds. */
static inline int trl_get_shape(trl_reader *in, trilane_tensor *tensor) {
    tensor->rank = TRILANE_DYNAMIC;
    if (trl_skip_nil(in)) return 1;
    size_t rank = trl_get_array(in, 0);
    if (rank > TRILANE_MAX_RANK) {
        trl_skip(in, rank);
        return 0;
    }
    tensor->rank = (int)rank;
    for (size_t axis = 0; axis < rank; axis++)
        tensor->shape[axis] = trl_skip_nil(in) ? TRILANE_DYNAMIC : (int64_t)trl_get_count(in);
    return 1;
}

/* Maps the memfd of spilled outputs. It must be sealed, or it could shrink and raise SIGBUS. */
static inline trilane_error trl_map_spill(trilane_request *request, trl_reader *in, int fd) {
    if (request->spill.data) return TRILANE_OK;
    if (fd == -EMFILE) {
        trl_say(request->message, "this process has no file descriptor left for the outputs.");
        return TRILANE_RESOURCE_EXHAUSTED;
    }
    int seals = fcntl(fd, TRL_F_GET_SEALS);
    off_t size = seals >= 0 && (seals & TRL_FIXED) == TRL_FIXED ? lseek(fd, 0, SEEK_END) : 0;
    if (!trl_expect(in, size > 0)) return TRILANE_UNAVAILABLE;
    void *data = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    if (data == MAP_FAILED) {
        trl_say(request->message, "cannot map the outputs: %s.", strerror(errno));
        return TRILANE_RESOURCE_EXHAUSTED;
    }
    request->spill.data = (char *)data, request->spill.size = (size_t)size;
    return TRILANE_OK;
}

static inline trilane_error trl_get_output(trilane_request *request, size_t index, trl_reader *in,
                                           int fd) {
    trl_port *port = &request->outputs[index];
    trilane_tensor *tensor = &port->tensor;
    size_t more = trl_get_array(in, 3);
    trilane_dtype dtype = trl_get_dtype(in);
    if (request->model->output_count) trl_expect(in, dtype == tensor->dtype);
    else tensor->dtype = dtype;
    if (!trl_get_shape(in, tensor) || !dtype) {
        trl_say(request->message, "output %zu has text, bytes or over %d dimensions, which the C "
                "client lacks.", index, TRILANE_MAX_RANK);
        return TRILANE_NOT_SUPPORTED;
    }
    trl_expect(in, trl_measure(tensor));
    size_t room = trl_place_of(port)->room;
    if (trl_skip_nil(in)) {
        trl_expect(in, tensor->size <= room);
        trl_point(port);
    } else {
        size_t offset = trl_get_count(in);
        trl_expect(in, !port->buffer && (tensor->size > room || !room));
        trl_expect(in, offset % trilane_dtype_size(dtype) == 0);
        trilane_error error = trl_map_spill(request, in, fd);
        if (error) return error;
        if (trl_expect(in, offset + tensor->size <= request->spill.size))
            tensor->data = request->spill.data + offset;
    }
    trl_skip(in, more);
    return TRILANE_OK;
}

static inline trilane_error trl_get_outputs(trilane_request *request, trl_reader in, int fd,
                                            int *is_bad) {
    size_t count = trl_get_array(&in, 0), declared = request->model->output_count;
    trilane_error error = TRILANE_OK;
    if (trl_expect(&in, !declared || count == declared) && count > request->max_outputs) {
        trl_say(request->message, "the model gave %zu outputs. The C client takes %d of one that "
                "declares none.", count, TRL_BARE_TENSORS);
        return TRILANE_NOT_SUPPORTED;
    }
    for (size_t i = 0; i < count && !error && !in.is_bad; i++)
        error = trl_get_output(request, i, &in, fd);
    if (!error && !in.is_bad) request->output_count = count;
    *is_bad = in.is_bad;
    return error;
}

static inline void trl_end(trilane_request *request, trilane_error error) {
    trilane_client *client = request->client;
    TRL_STORE(request->id, 0);
    request->error = error, request->has_ended = 1;
    if (error) request->output_count = 0;
    client->spinners[request->spin]--;
    trl_remove(&request->queue);
    if (request->callback) trl_append(&client->ended, &request->queue), client->ended_count++;
}

static inline void trl_on_outcome(trilane_client *client, trl_reader *in, size_t fields, int fd) {
    enum { TRL_FINISHED = 3, TRL_CANCELLED = 5, TRL_REJECTED = 7 };
    uint64_t id = trl_get_count(in);
    trl_link *item = client->open.next;
    while (item->owner && TRL_LOAD(((trilane_request *)item->owner)->id) != id) item = item->next;
    trilane_request *request = (trilane_request *)item->owner;
    int64_t status = trl_get_integer(in, TRL_FINISHED, TRL_REJECTED);
    if (!trl_expect(in, fields >= 9) || !trl_expect(in, request != NULL)) return;

    trilane_error error = status == TRL_CANCELLED ? TRILANE_CANCELLED : TRILANE_OK;
    if (!trl_skip_nil(in)) error = trl_get_failure(in, request->message);
    else if (error) trl_say(request->message, "the request was cancelled.");
    trl_expect(in, (status == TRL_FINISHED) == !error);
    trl_skip(in, 1); /* Whether it was refused for overload, which the failure says too. */
    trl_reader outputs = *in;
    trl_skip(in, 1);
    request->timings.queue_ms = trl_get_real(in);
    request->timings.run_ms = trl_get_real(in);
    request->timings.paused_ms = trl_get_real(in);
    request->timings.preemptions = (unsigned)trl_get_count(in);
    request->timings.cores = fields > 9 ? (unsigned)trl_get_count(in) : 1;
    request->timings.batch_size = fields > 10 ? (unsigned)trl_get_count(in) : 1;
    if (!error && !in->is_bad) error = trl_get_outputs(request, outputs, fd, &in->is_bad);
    if (!in->is_bad) trl_end(request, error);
}

static inline void trl_on_welcome(trilane_client *client, trl_reader *in, size_t fields) {
    trl_get_integer(in, 1, 1);
    trl_skip(in, 1); /* The number of cores. */
    client->max_memory = trl_get_count(in);
    client->max_segments = trl_get_count(in);
    client->max_model = trl_get_count(in);
    client->max_message = trl_get_count(in);
    if (client->max_memory > TRL_MAX_BYTES) client->max_memory = TRL_MAX_BYTES;
    if (client->max_message > TRL_PACKET_BYTES) client->max_message = TRL_PACKET_BYTES;
    for (size_t left = fields > 6 ? trl_get_array(in, 0) : 0; left; left--) {
        trl_text capability = trl_get_text(in);
        client->has_max_cores |= trl_equals(capability, "max_cores");
        client->has_signature |= trl_equals(capability, "signature");
        client->has_max_batch |= trl_equals(capability, "max_batch");
    }
    client->is_welcome = !in->is_bad;
}

/* Keeps `loaded` or `notloaded` for the call that waits for it. */
static inline void trl_on_model(trilane_client *client, trl_reader *in) {
    uint64_t id = (uint64_t)trl_get_integer(in, 1, INT64_MAX);
    size_t size = (size_t)(in->end - client->incoming);
    if (in->is_bad) return;
    if (id == client->probe) {
        client->probe = 0;
    } else if (id == client->query) {
        client->query = 0, client->answer_size = size;
        client->answer = (unsigned char *)malloc(size);
        if (client->answer) memcpy(client->answer, client->incoming, size);
    } else {
        trl_expect(in, id <= client->last_abandoned);
    }
}

static inline void trl_on_farewell(trilane_client *client, trl_reader *in) {
    char message[TRL_MESSAGE_BYTES];
    trilane_error error = trl_get_failure(in, message);
    if (in->is_bad || client->has_reason) return;
    client->refusal = error;
    trl_blame(client, "the daemon at %s hung up: %s", client->address, message);
}

/* Handles the packet in `incoming`, and returns whether the connection goes on. */
static inline int trl_on_packet(trilane_client *client, size_t size, int fd) {
    trl_reader in = {client->incoming, client->incoming + size, 0}, whole = in;
    trl_skip(&whole, 1);
    trl_expect(&in, !whole.is_bad && whole.at == whole.end);
    size_t fields = trl_get_array(&in, 1);
    trl_text name = trl_get_text(&in);
    int is_farewell = trl_equals(name, "farewell");
    if (is_farewell) trl_on_farewell(client, &in);
    else if (trl_equals(name, "outcome")) trl_on_outcome(client, &in, fields, fd);
    else if (trl_equals(name, "loaded") || trl_equals(name, "notloaded")) trl_on_model(client, &in);
    else if (trl_expect(&in, !client->is_welcome && trl_equals(name, "welcome")))
        trl_on_welcome(client, &in, fields);
    if (in.is_bad) trl_blame_damage(client);
    return !in.is_bad && !is_farewell;
}

typedef union trl_control {
    size_t alignment;
    unsigned char bytes[CMSG_SPACE(sizeof(int))];
} trl_control;

/* Returns the first descriptor of a packet and closes the others. Without one it returns -EBADF,
 * or -EMFILE if this process had no room for it. */
static inline int trl_take_fd(struct msghdr *packet) {
    struct cmsghdr *header = CMSG_FIRSTHDR(packet);
    int first = packet->msg_flags & MSG_CTRUNC ? -EMFILE : -EBADF;
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return first;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, (unsigned char *)header + CMSG_LEN(at), sizeof fd);
        if (at) close(fd);
        else first = fd;
    }
    return first;
}

/* Handles one packet. Returns 1, or 0 if there is none yet, or -1 if the connection is over.
 * Without MSG_DONTWAIT it waits for a tick at most, or until a signal comes. */
static inline int trl_receive(trilane_client *client, int sock, int flags) {
    trl_control control;
    struct iovec part = {client->incoming, sizeof client->incoming};
    struct msghdr packet;
    ssize_t size;
    memset(&packet, 0, sizeof packet);
    packet.msg_iov = &part, packet.msg_iovlen = 1;
    packet.msg_control = control.bytes, packet.msg_controllen = sizeof control.bytes;
    do size = recvmsg(sock, &packet, flags | MSG_CMSG_CLOEXEC);
    while (size < 0 && errno == ECONNRESET); /* That comes once, ahead of the last packets. */
    if (size < 0) return errno == EAGAIN || errno == EINTR ? 0 : -1;
    int fd = trl_take_fd(&packet);
    if (packet.msg_flags & MSG_TRUNC) trl_blame_damage(client), size = 0;
    int goes_on = size && trl_on_packet(client, (size_t)size, fd);
    trl_close_fd(fd);
    client->silent_ticks = 0, client->next_tick = trl_after(client->tick);
    return goes_on ? 1 : -1;
}

/* Ends the connection for good. The answers that came before still count, and the other requests
 * fail. A socket that is shut down stays readable, and so trilane_fd does. */
static inline trilane_error trl_lose(trilane_client *client) {
    if (!client->is_lost) {
        client->is_lost = 1;
        shutdown(client->lifeline, SHUT_RDWR);
        if (client->direct >= 0) {
            shutdown(client->direct, SHUT_RDWR);
            while (trl_receive(client, client->direct, MSG_DONTWAIT) > 0) continue;
        }
        while (trl_receive(client, client->lifeline, MSG_DONTWAIT) > 0) continue;
        trl_blame(client, "the daemon at %s has gone.", client->address);
    }
    while (trl_is_linked(&client->open)) {
        trilane_request *request = (trilane_request *)client->open.next->owner;
        trl_say(request->message, "%s", client->reason);
        trl_end(request, TRILANE_UNAVAILABLE);
    }
    return TRL_FAIL(TRILANE_UNAVAILABLE, "%s", client->reason);
}

/* ---- Sending and waiting --------------------------------------------------------------------- */

static inline int trl_is_usable(const trilane_client *client) {
    return !client->is_lost && client->pid == getpid();
}

static inline trilane_error trl_check_process(const trilane_client *client) {
    if (!client) return trl_missing("client");
    if (client->pid == getpid()) return TRILANE_OK;
    return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "this client was made before a fork, and is the "
                    "parent's. Close it, and connect again.");
}

static inline trilane_error trl_check_client(trilane_client *client) {
    trilane_error error = trl_check_process(client);
    return error || !client->is_lost ? error : trl_lose(client);
}

/* Sends a packet, and returns 0 or an errno. A signal handler may call it. */
static inline int trl_transmit(const trilane_client *client, int sock, trl_writer out, int fd) {
    trl_control control;
    struct iovec part = {out.bytes, out.size};
    struct msghdr packet;
    memset(&packet, 0, sizeof packet);
    packet.msg_iov = &part, packet.msg_iovlen = 1;
    if (fd >= 0) {
        memset(&control, 0, sizeof control);
        packet.msg_control = control.bytes, packet.msg_controllen = sizeof control.bytes;
        struct cmsghdr *header = (struct cmsghdr *)packet.msg_control;
        header->cmsg_level = SOL_SOCKET, header->cmsg_type = SCM_RIGHTS;
        header->cmsg_len = CMSG_LEN(sizeof fd);
        memcpy(control.bytes + CMSG_LEN(0), &fd, sizeof fd);
    }
    int64_t next_tick = 0;
    for (int ticks = 0; sendmsg(sock, &packet, MSG_DONTWAIT | MSG_NOSIGNAL) < 0;) {
        struct pollfd watched = {sock, POLLOUT, 0};
        if (errno != EAGAIN && errno != EINTR) return errno;
        if (trl_now() >= next_tick) {
            if (ticks++ == TRL_TICKS) return ETIMEDOUT;
            next_tick = trl_after(client->tick);
        }
        trl_poll(&watched, 1, next_tick);
    }
    return 0;
}

/* Sends a message that is only a name and an id. */
static inline int trl_transmit_id(const trilane_client *client, int sock, const char *name,
                                  uint64_t id, int fd) {
    unsigned char bytes[32];
    trl_writer out = trl_begin(bytes, sizeof bytes, name, 1);
    trl_put_count(&out, id);
    return trl_transmit(client, sock, out, fd);
}

/* Takes 0 or an errno. A connection that has dropped a message is of no more use. */
static inline trilane_error trl_lose_if(trilane_client *client, int cause) {
    if (cause == ETIMEDOUT)
        trl_blame(client, "the daemon at %s has not responded for %.0f ms.", client->address,
                  (double)client->tick * TRL_TICKS / 1e6);
    else if (cause && cause != EPIPE && cause != ECONNRESET && cause != ENOTCONN)
        trl_blame(client, "cannot talk to the daemon at %s: %s.", client->address, strerror(cause));
    return cause ? trl_lose(client) : TRILANE_OK;
}

static inline trl_writer trl_begin_message(trilane_client *client, const char *name,
                                           size_t fields) {
    return trl_begin(client->outgoing, client->max_message, name, fields);
}

static inline trilane_error trl_check_size(trl_writer out) {
    if (out.size <= out.room) return TRILANE_OK;
    return TRL_FAIL(TRILANE_RESOURCE_EXHAUSTED, "a message of %zu bytes is over the daemon's limit "
                    "of %zu (max_message_kb).", out.size, out.room);
}

static inline trilane_error trl_send(trilane_client *client, int sock, trl_writer out, int fd) {
    trilane_error error = trl_check_size(out);
    return error ? error : trl_lose_if(client, trl_transmit(client, sock, out, fd));
}

/* Sets the timer, which makes trilane_fd readable for callbacks whose outcomes were read during
 * another call, and for the next tick. */
static inline void trl_set_timer(trilane_client *client) {
    int64_t at = client->ended_count ? 1 : trl_is_linked(&client->open) ? client->next_tick : 0;
    if (at == client->timer_at) return;
    long timer_spec[4] = {0, 0, at / 1000000000, at % 1000000000};
    trl_syscall(SYS_timerfd_settime, (long)client->timer, TRL_TIMER_ABSTIME, timer_spec, NULL);
    client->timer_at = at;
}

/* Call this before asking for an answer. Silence counts only while the daemon owes one. */
static inline void trl_start_watching(trilane_client *client) {
    if (!trl_is_linked(&client->open))
        client->silent_ticks = 0, client->next_tick = trl_after(client->tick);
}

/* Returns whether an outcome is later than the stopping of a worker can explain. */
static inline int trl_is_overdue(trilane_client *client, int64_t now) {
    for (trl_link *item = client->open.next; item->owner; item = item->next) {
        trilane_request *request = (trilane_request *)item->owner;
        if (request->deadline > now && TRL_LOAD(request->cancelled_id) == TRL_LOAD(request->id))
            request->deadline = now;
        if (request->deadline < now - TRL_GRACE_NS) return 1;
    }
    return 0;
}

/* Notices a daemon that is alive but frozen, which no socket reports. It counts ticks and not
 * time, so a freeze of this process uses up only one. A silent daemon may just be busy with long
 * work, so unless an outcome is overdue anyway, it is asked for a model that cannot exist. */
static inline void trl_watch(trilane_client *client, int64_t now) {
    if (now < client->next_tick) return;
    client->next_tick = now + client->tick;
    if (++client->silent_ticks >= TRL_TICKS) {
        trl_lose_if(client, ETIMEDOUT);
    } else if (client->is_welcome && !client->probe && !trl_is_overdue(client, now)) {
        unsigned char bytes[32];
        trl_writer out = trl_begin(bytes, sizeof bytes, "use", 3);
        trl_put_count(&out, client->probe = ++client->last_id);
        trl_put_string(&out, "");
        trl_put_array(&out, 0);
        trl_send(client, client->lifeline, out, -1);
    }
}

/* Handles answers until `*done` is not 0, the time has come, or the daemon is lost.
 * LOW workers give way to every other task, so a caller that spun on their core would starve its
 * own request. It goes to sleep once it sees that another task wants the core. */
static inline void trl_wait(trilane_client *client, const size_t *done, int64_t until,
                            trl_spin spin) {
    while (!*done && !client->is_lost) {
        struct pollfd watched[2] = {{client->direct, POLLIN, 0}, {client->lifeline, POLLIN, 0}};
        int is_owed = !client->is_welcome || client->query || trl_is_linked(&client->open);
        int64_t wake_at = is_owed && client->next_tick < until ? client->next_tick : until;
        if (trl_poll(watched, 2, spin ? 0 : wake_at) < 0 && errno != EINTR)
            trl_lose_if(client, errno);
        for (int i = 0; i < 2 && !client->is_lost; i++)
            if (watched[i].revents && trl_receive(client, watched[i].fd, MSG_DONTWAIT) < 0)
                trl_lose(client);
        if (*done || client->is_lost) break;
        int64_t now = trl_now();
        if (is_owed) trl_watch(client, now);
        if (now >= until) break;
        if (spin) sched_yield();
        if (spin == TRL_SPIN_IF_ALONE && trl_now() - now > 500000) spin = TRL_SLEEP;
    }
}

/* ---- Segments and buffers -------------------------------------------------------------------- */

/* The daemon drops a client that attaches more than its limits allow, so they are checked here. */
static inline trilane_error trl_attach(trilane_client *client, size_t size, trl_segment *segment) {
    if (client->segments >= client->max_segments)
        return TRL_FAIL(TRILANE_RESOURCE_EXHAUSTED, "this client holds %zu segments of shared "
                        "memory, which is the daemon's max_client_buffers.", client->segments);
    if (size > client->max_memory - client->memory)
        return TRL_FAIL(TRILANE_RESOURCE_EXHAUSTED, "%zu more bytes of shared memory, beside %zu, "
                        "are over the daemon's max_client_memory_mb of %zu.", size, client->memory,
                        client->max_memory >> 20);
    int fd = trl_fixed_memfd("trilane-buffer", size);
    if (fd < 0) return trl_system_failure("make shared memory");
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    trilane_error error = data == MAP_FAILED ? trl_system_failure("map shared memory") : TRILANE_OK;
    if (!error) {
        segment->id = ++client->last_id, segment->data = (char *)data, segment->size = size;
        int cause = trl_transmit_id(client, client->lifeline, "attach", segment->id, fd);
        error = trl_lose_if(client, cause);
        if (error) trl_unmap(segment);
        else client->segments++, client->memory += size;
    }
    close(fd);
    return error;
}

/* Sends `detach` or `unload`. Freeing cannot fail, so it leaves trilane_message as it is, and if
 * the connection breaks, the next wait finds out. */
static inline void trl_release(trilane_client *client, const char *name, uint64_t id) {
    if (trl_is_usable(client) && trl_transmit_id(client, client->lifeline, name, id, -1))
        shutdown(client->lifeline, SHUT_RDWR);
}

static inline void trl_detach(trilane_client *client, trl_segment *segment) {
    if (!segment->id) return;
    trl_release(client, "detach", segment->id);
    client->segments--, client->memory -= segment->size;
    trl_unmap(segment);
}

TRL_API trilane_error trilane_buffer_new(trilane_client *client, size_t size,
                                         trilane_buffer **buffer) {
    if (!buffer) return trl_missing("place for the buffer");
    *buffer = NULL;
    trilane_error error = trl_check_client(client);
    if (error) return error;
    if (!size) return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "a buffer needs a size above 0.");
    trilane_buffer *made = (trilane_buffer *)calloc(1, sizeof *made);
    if (!made) return trl_system_failure("make a buffer");
    error = trl_attach(client, size, &made->segment);
    if (error) {
        free(made);
        return error;
    }
    made->client = client, made->users = 1, made->link.owner = made;
    trl_append(&client->buffers, &made->link);
    *buffer = made;
    return TRILANE_OK;
}

TRL_API void trilane_buffer_free(trilane_buffer *buffer) {
    if (!buffer || --buffer->users) return;
    trl_detach(buffer->client, &buffer->segment);
    trl_remove(&buffer->link);
    free(buffer);
}

TRL_API void *trilane_buffer_data(const trilane_buffer *buffer) {
    return buffer ? buffer->segment.data : NULL;
}

TRL_API size_t trilane_buffer_size(const trilane_buffer *buffer) {
    return buffer ? buffer->segment.size : 0;
}

/* ---- Model files. The daemon opens no path, so it gets a frozen copy. ------------------------ */

typedef struct trl_copy {
    int fd;
    size_t size, limit;
} trl_copy;

static inline trilane_error trl_begin_copy(const trilane_client *client, trl_copy *copy) {
    copy->fd = trl_memfd("trilane-model"), copy->size = 0, copy->limit = client->max_model;
    return copy->fd < 0 ? trl_system_failure("make a copy of it") : TRILANE_OK;
}

static inline trilane_error trl_check_copy(const trl_copy *copy, size_t more) {
    if (copy->size <= copy->limit && more <= copy->limit - copy->size) return TRILANE_OK;
    return TRL_FAIL(TRILANE_RESOURCE_EXHAUSTED, "it is over the daemon's max_model_mb of %zu.",
                    copy->limit >> 20);
}

/* Appends `size` bytes, from memory or else from the start of a file. */
static inline trilane_error trl_copy_from(trl_copy *copy, const char *bytes, int fd, size_t size) {
    trilane_error error = trl_check_copy(copy, size);
    if (error) return error;
    lseek(copy->fd, (off_t)copy->size, SEEK_SET);
    for (size_t done = 0; done < size;) {
        off_t from = (off_t)done;
        ssize_t count = bytes ? write(copy->fd, bytes + done, size - done)
                              : sendfile(copy->fd, fd, &from, size - done);
        if (!count) return TRL_FAIL(TRILANE_INVALID_MODEL, "it shrank while it was being read.");
        if (count > 0) done += (size_t)count;
        else if (errno != EINTR) return trl_system_failure("make a copy of it");
    }
    copy->size += size;
    return TRILANE_OK;
}

static inline trilane_error trl_unreadable(const char *path) {
    trilane_error error = TRILANE_INVALID_MODEL;
    if (errno == EACCES || errno == EPERM) error = TRILANE_PERMISSION_DENIED;
    if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) error = TRILANE_RESOURCE_EXHAUSTED;
    return TRL_FAIL(error, "cannot read '%s': %s.", path, strerror(errno));
}

/* Appends a file. Opening a pipe or a device could block or have effects, so it looks first. */
static inline trilane_error trl_copy_file(trl_copy *copy, const char *path) {
    struct stat found;
    int fd;
    if (stat(path, &found)) return trl_unreadable(path);
    if (!S_ISREG(found.st_mode))
        return TRL_FAIL(TRILANE_INVALID_MODEL, "'%s' is a folder, a pipe or a device.", path);
    do fd = open(path, O_RDONLY | O_NONBLOCK | TRL_O_CLOEXEC);
    while (fd < 0 && errno == EINTR);
    if (fd < 0) return trl_unreadable(path);
    trilane_error error = trl_copy_from(copy, NULL, fd, (size_t)found.st_size);
    close(fd);
    return error;
}

/* Cuts a path after its last slash. */
static inline void trl_cut_to_folder(char *path) {
    char *slash = strrchr(path, '/');
    if (slash) slash[1] = 0;
    else memcpy(path, "./", 3);
}

static inline int trl_is_within(const char *path, const char *folder) {
    size_t size = strlen(folder);
    return !strncmp(path, folder, size) && (folder[size - 1] == '/' || path[size] == '/');
}

/* Appends an external file, which must lie within the model's folder. Otherwise a stranger's model
 * could read this user's other files. If the model is a link, its target's folder counts too. */
static inline trilane_error trl_copy_external(trl_copy *copy, const char *model, trl_text name) {
    char folders[2][TRL_PATH_BYTES], given[TRL_PATH_BYTES], real[TRL_PATH_BYTES];
    struct stat found;
    trl_path(given, sizeof given, "%s", model);
    trl_cut_to_folder(given);
    if (!trl_realpath(given, folders[0]) || !trl_realpath(model, folders[1]))
        return trl_unreadable(model);
    trl_cut_to_folder(folders[1]);
    int is_path = !memchr(name.bytes, 0, name.size), length = (int)name.size;
    for (int i = 0; i < 2 && is_path; i++) {
        const char *folder = length && *name.bytes == '/' ? "" : folders[i];
        is_path = trl_path(given, sizeof given, "%s/%.*s", folder, length, name.bytes);
        if (!trl_lstat(given, &found)) break;
    }
    if (is_path && !trl_realpath(given, real)) return trl_unreadable(given);
    if (is_path && (trl_is_within(real, folders[0]) || trl_is_within(real, folders[1])))
        return trl_copy_file(copy, real);
    return TRL_FAIL(TRILANE_INVALID_MODEL, "its external data '%.*s' lies outside its folder.",
                    length, name.bytes);
}

/* ---- Models ---------------------------------------------------------------------------------- */

typedef struct trl_loading {
    trilane_client *client;
    trilane_model_options options;
    int64_t until;
    char name[TRL_NAME_BYTES];
    uint64_t id;
    unsigned char *answer; /* The last one, into which `missing` points. */
    trl_reader missing;
    size_t missing_count;
} trl_loading;

static inline trilane_error trl_check_name(const char *what, const char *name) {
    char copy[TRL_NAME_BYTES];
    if (!name || trl_copy_text(copy, sizeof copy, TRL_NAME_CHARS, trl_text_of(name)))
        return TRILANE_OK;
    return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "the %s must be UTF-8, of at most %d characters.",
                    what, TRL_NAME_CHARS);
}

static inline trilane_error trl_check_priority(int priority) {
    if (priority >= TRILANE_LOW && priority <= TRILANE_HIGH) return TRILANE_OK;
    return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "a priority is TRILANE_LOW, TRILANE_MID or "
                    "TRILANE_HIGH, got %d.", priority);
}

static inline void trl_put_priority(trl_writer *out, trilane_priority priority) {
    trl_put_count(out, (unsigned)((int)priority - TRILANE_LOW));
}

static inline void trl_put_max_cores(trl_writer *out, const trl_loading *loading) {
    if (loading->options.max_cores) trl_put_count(out, loading->options.max_cores);
    else trl_put_nil(out);
}

/* Writes the last two fields of `load` and `use`. */
static inline void trl_put_max_batch(trl_writer *out, const trl_loading *loading) {
    trl_put_bool(out, 0); /* Not "until warm". */
    trl_put_count(out, loading->options.max_batch ? loading->options.max_batch : 1);
}

static inline trilane_error trl_begin_loading(trl_loading *loading, trilane_client *client,
                                              const trilane_model_options *given, trl_text name,
                                              trilane_model **model) {
    const trilane_model_options *options = &loading->options;
    memset(loading, 0, sizeof *loading);
    if (given) loading->options = *given;
    if (!model) return trl_missing("place for the model");
    *model = NULL;
    trilane_error error = trl_check_client(client);
    if (!error) error = trl_check_priority(options->priority);
    if (!error) error = trl_check_name("device", options->device);
    if (!error) error = trl_check_name("signature", options->signature);
    if (error) return error;
    int64_t timeout = trl_nanoseconds(options->load_timeout_ms);
    if (timeout < 0) return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "load_timeout_ms is negative.");
    const char *lacking = NULL;
    if (options->max_cores && !client->has_max_cores) lacking = "max_cores";
    if (options->signature && !client->has_signature) lacking = "signature";
    if (options->max_batch > 1 && !client->has_max_batch) lacking = "max_batch";
    if (lacking)
        return TRL_FAIL(TRILANE_NOT_SUPPORTED, "the daemon is of an older release, which lacks the "
                        "option %s.", lacking);
    loading->client = client, loading->until = timeout ? trl_after(timeout) : TRL_NEVER;
    trl_copy_text(loading->name, sizeof loading->name, TRL_NAME_CHARS, name);
    return TRILANE_OK;
}

/* Copies text to the model's strings. It took more room in the packet, so they cannot run out. */
static inline const char *trl_get_string(trl_reader *in, char **strings) {
    trl_text text = trl_get_text(in);
    if (!text.size) return "";
    char *copy = (char *)memcpy(*strings, text.bytes, text.size);
    copy[text.size] = 0, *strings += text.size + 1;
    return copy;
}

static inline trilane_error trl_get_spec(trl_reader *in, trilane_tensor *tensor, char **strings) {
    size_t more = trl_get_array(in, 5);
    tensor->name = trl_get_string(in, strings);
    int has_shape = trl_get_shape(in, tensor);
    tensor->dtype = trl_get_dtype(in);
    tensor->layout = trl_skip_nil(in) ? "" : trl_get_string(in, strings);
    if (!trl_skip_nil(in)) {
        more += trl_get_array(in, 2);
        tensor->scale = trl_get_real(in);
        tensor->zero_point = trl_get_integer(in, INT64_MIN, INT64_MAX);
    }
    trl_skip(in, more);
    trl_measure(tensor);
    if (has_shape && tensor->dtype) return TRILANE_OK;
    return TRL_FAIL(TRILANE_NOT_SUPPORTED, "its tensor '%s' has text, bytes or over %d dimensions, "
                    "which the C client lacks.", tensor->name, TRILANE_MAX_RANK);
}

/* Makes a model of the rest of `loaded`, in one allocation. */
static inline trilane_error trl_get_model(trl_loading *loading, trl_reader *in,
                                          trilane_model **model) {
    trl_reader ahead = *in;
    trl_skip(&ahead, 1);
    size_t inputs = trl_get_array(&ahead, 0);
    trl_skip(&ahead, inputs);
    size_t outputs = trl_get_array(&ahead, 0), count = inputs + outputs;
    if (!trl_expect(in, !ahead.is_bad && inputs <= TRL_MAX_TENSORS && outputs <= TRL_MAX_TENSORS))
        return TRILANE_UNAVAILABLE;
    size_t size = sizeof **model + count * sizeof(trilane_tensor) + (size_t)(in->end - in->at);
    trilane_model *made = (trilane_model *)calloc(1, size);
    if (!made) return trl_system_failure("describe it");
    made->tensors = (trilane_tensor *)(made + 1);
    char *strings = (char *)(made->tensors + count);
    made->device = trl_get_string(in, &strings);
    trilane_error error = TRILANE_OK;
    trl_get_array(in, 0);
    for (size_t i = 0; i < count && !error; i++) {
        if (i == inputs) trl_get_array(in, 0);
        error = trl_get_spec(in, &made->tensors[i], &strings);
    }
    if (error || in->is_bad) {
        free(made);
        return error;
    }
    made->client = loading->client, made->id = loading->id, made->users = 1;
    made->input_count = outputs ? inputs : 0, made->output_count = outputs;
    made->priority = loading->options.priority, made->link.owner = made;
    trl_append(&made->client->models, &made->link);
    *model = made;
    return TRILANE_OK;
}

/* Writes the start of `load` or `use`, with a new id. */
static inline trl_writer trl_begin_query(trl_loading *loading, const char *name, size_t fields) {
    trl_writer out = trl_begin_message(loading->client, name, fields);
    trl_put_count(&out, loading->id = ++loading->client->last_id);
    trl_put_string(&out, loading->name);
    return out;
}

static inline trilane_error trl_read_answer(trl_loading *loading, size_t size,
                                            trilane_model **model) {
    trl_reader in = {loading->answer, loading->answer + size, 0};
    trilane_error error;
    trl_get_array(&in, 0);
    int is_loaded = trl_equals(trl_get_text(&in), "loaded");
    trl_skip(&in, 1);
    if (is_loaded) {
        error = trl_get_model(loading, &in, model);
    } else {
        error = trl_get_failure(&in, trl_message);
        size_t count = trl_get_array(&in, 0);
        loading->missing = in;
        for (size_t i = 0; i < count; i++) trl_get_text(&in);
        loading->missing_count = in.is_bad ? 0 : count;
    }
    if (!in.is_bad) return error;
    trl_blame_damage(loading->client);
    return trl_lose(loading->client);
}

/* Sends a query, and waits for its model. */
static inline trilane_error trl_ask(trl_loading *loading, trl_writer out, int fd,
                                    trilane_model **model) {
    trilane_client *client = loading->client;
    trilane_error error = trl_send(client, client->lifeline, out, fd);
    if (error) return error;
    trl_start_watching(client);
    client->query = loading->id, client->answer = NULL, client->answer_size = 0;
    trl_wait(client, &client->answer_size, loading->until, TRL_SLEEP);
    trl_set_timer(client);
    free(loading->answer);
    loading->answer = client->answer, loading->missing_count = 0, client->query = 0;
    if (client->is_lost) return trl_lose(client);
    if (loading->answer) {
        error = trl_read_answer(loading, client->answer_size, model);
    } else if (client->answer_size) {
        error = TRL_FAIL(TRILANE_RESOURCE_EXHAUSTED, "there is no memory for its description.");
    } else {
        client->last_abandoned = loading->id;
        error = TRL_FAIL(TRILANE_TIMEOUT, "it took over the load_timeout_ms of %g.",
                         loading->options.load_timeout_ms);
    }
    if (error) trl_release(client, "unload", loading->id);
    return error;
}

/* Adds the external files that the last answer missed to a copy, freezes it, and loads it. */
static inline trilane_error trl_load_copy(trl_loading *loading, trl_copy *copy, const char *path,
                                          trilane_model **model) {
    const trilane_model_options *options = &loading->options;
    trl_writer out = trl_begin_query(loading, "load", 14);
    trl_put_string(&out, options->device ? options->device : "auto");
    trl_put_array(&out, 1);
    trl_put_priority(&out, options->priority);
    trl_put_count(&out, copy->size);
    trl_put_array(&out, loading->missing_count);
    for (size_t i = 0; i < loading->missing_count; i++) {
        trl_text name = trl_get_text(&loading->missing);
        size_t offset = copy->size = trl_aligned(copy->size);
        trilane_error error = trl_copy_external(copy, path, name);
        if (error) return error;
        trl_put_array(&out, 3);
        trl_put_text(&out, name);
        trl_put_count(&out, offset);
        trl_put_count(&out, copy->size - offset);
    }
    trl_put_array(&out, 0); /* No conversions of inputs or outputs, and not only "if known". */
    trl_put_array(&out, 0);
    trl_put_bool(&out, 0);
    trl_put_max_cores(&out, loading);
    trl_put_priority(&out, options->priority);
    if (options->signature) trl_put_string(&out, options->signature);
    else trl_put_nil(&out);
    trl_put_max_batch(&out, loading);
    if (trl_syscall(SYS_ftruncate, (long)copy->fd, copy->size) || /* The last file may be empty. */
        fcntl(copy->fd, TRL_F_ADD_SEALS, TRL_FROZEN))
        return trl_system_failure("seal its copy");
    return trl_ask(loading, out, copy->fd, model);
}

static inline trilane_error trl_end_loading(trl_loading *loading, trilane_error error,
                                            const char *verb, const char *subject) {
    free(loading->answer);
    return error ? TRL_FAIL(error, "cannot %s '%.300s': %s", verb, subject, trl_message) : error;
}

TRL_API trilane_error trilane_model_open(trilane_client *client, const char *name,
                                         const trilane_model_options *options,
                                         trilane_model **model) {
    trl_loading loading;
    const char *shown = name ? name : "";
    trilane_error error = trl_begin_loading(&loading, client, options, trl_text_of(shown), model);
    if (!error) error = name ? trl_check_name("name", name) : trl_missing("name");
    if (!error && (loading.options.device || loading.options.signature))
        error = TRL_FAIL(TRILANE_INVALID_ARGUMENT, "an installed model has the device and the "
                         "signature that the daemon's operator chose.");
    if (!error) {
        trl_writer out = trl_begin_query(&loading, "use", 9);
        trl_put_array(&out, 1);
        trl_put_priority(&out, loading.options.priority);
        trl_put_max_cores(&out, &loading);
        trl_put_array(&out, 0); /* No conversions of inputs or outputs. */
        trl_put_array(&out, 0);
        trl_put_array(&out, 2); /* No names of inputs or outputs from an earlier daemon. */
        trl_put_array(&out, 0);
        trl_put_array(&out, 0);
        trl_put_max_batch(&out, &loading);
        error = trl_ask(&loading, out, -1, model);
    }
    return trl_end_loading(&loading, error, "open", shown);
}

static inline trl_text trl_stem(const char *path) {
    const char *slash = strrchr(path, '/');
    trl_text stem = trl_text_of(slash ? slash + 1 : path);
    const char *dot = strrchr(stem.bytes, '.');
    if (dot && dot != stem.bytes) stem.size = (size_t)(dot - stem.bytes);
    return stem;
}

TRL_API trilane_error trilane_model_load(trilane_client *client, const char *path,
                                         const trilane_model_options *options,
                                         trilane_model **model) {
    trl_loading loading;
    trl_copy alone = {-1, 0, 0}, whole = {-1, 0, 0};
    const char *shown = path ? path : "";
    trilane_error error = trl_begin_loading(&loading, client, options, trl_stem(shown), model);
    if (!error) error = path ? trl_begin_copy(client, &alone) : trl_missing("path");
    if (!error) error = trl_copy_file(&alone, shown);
    if (!error) error = trl_load_copy(&loading, &alone, shown, model);
    if (loading.missing_count) {
        error = trl_begin_copy(client, &whole);
        if (!error) error = trl_copy_from(&whole, NULL, alone.fd, alone.size);
        if (!error) error = trl_load_copy(&loading, &whole, shown, model);
    }
    trl_close_fd(alone.fd);
    trl_close_fd(whole.fd);
    return trl_end_loading(&loading, error, "load", shown);
}

TRL_API trilane_error trilane_model_load_bytes(trilane_client *client, const void *bytes,
                                               size_t size, const trilane_model_options *options,
                                               trilane_model **model) {
    trl_loading loading;
    trl_copy copy = {-1, 0, 0};
    trilane_error error = trl_begin_loading(&loading, client, options, trl_text_of("model"), model);
    if (!error) error = bytes ? trl_begin_copy(client, &copy) : trl_missing("address of its bytes");
    if (!error) error = trl_copy_from(&copy, (const char *)bytes, -1, size);
    if (!error) error = trl_load_copy(&loading, &copy, "", model);
    trl_close_fd(copy.fd);
    return trl_end_loading(&loading, error, "load", "model");
}

TRL_API void trilane_model_free(trilane_model *model) {
    if (!model || --model->users) return;
    trl_release(model->client, "unload", model->id);
    trl_remove(&model->link);
    free(model);
}

TRL_API size_t trilane_model_input_count(const trilane_model *model) {
    return model ? model->input_count : 0;
}

TRL_API size_t trilane_model_output_count(const trilane_model *model) {
    return model ? model->output_count : 0;
}

TRL_API const trilane_tensor *trilane_model_input(const trilane_model *model, size_t index) {
    return index < trilane_model_input_count(model) ? &model->tensors[index] : NULL;
}

TRL_API const trilane_tensor *trilane_model_output(const trilane_model *model, size_t index) {
    if (index >= trilane_model_output_count(model)) return NULL;
    return &model->tensors[model->input_count + index];
}

TRL_API const char *trilane_model_device(const trilane_model *model) {
    return model ? model->device : NULL;
}

/* ---- Requests' tensors ----------------------------------------------------------------------- */

/* Gives each port its tensor and its place in the block, and returns the size of the block. */
static inline size_t trl_lay_out(trilane_request *request) {
    size_t size = 0;
    for (size_t i = 0; i < request->max_inputs + request->max_outputs; i++) {
        trl_port *port = &request->inputs[i];
        if (request->model->output_count) port->tensor = request->model->tensors[i];
        else port->tensor.name = port->tensor.layout = "";
        if (!trl_measure(&port->tensor)) port->tensor.rank = TRILANE_DYNAMIC;
        int may_grow = port->tensor.rank < 0 && i >= request->max_inputs;
        port->home.segment = &request->block, port->home.offset = size;
        size += port->home.room = may_grow ? TRL_FIRST_ROOM : trl_aligned(port->tensor.size);
    }
    return size + 64; /* An empty tensor at the end needs an address too. */
}

TRL_API trilane_error trilane_request_new(trilane_model *model, trilane_request **request) {
    if (!request) return trl_missing("place for the request");
    *request = NULL;
    trilane_error error = model ? trl_check_client(model->client) : trl_missing("model");
    if (error) return error;
    size_t inputs = model->output_count ? model->input_count : TRL_BARE_TENSORS;
    size_t outputs = model->output_count ? model->output_count : TRL_BARE_TENSORS;
    size_t size = sizeof **request + (inputs + outputs) * sizeof(trl_port);
    trilane_request *made = (trilane_request *)calloc(1, size);
    if (!made) return trl_system_failure("make a request");
    made->client = model->client, made->model = model;
    made->inputs = (trl_port *)(made + 1), made->outputs = made->inputs + inputs;
    made->max_inputs = inputs, made->max_outputs = outputs;
    made->input_count = model->input_count;
    made->priority = model->priority, made->timeout = 3000000000;
    error = trl_attach(made->client, trl_lay_out(made), &made->block);
    if (error) {
        free(made);
        return error;
    }
    for (size_t i = 0; i < inputs; i++) trl_point(&made->inputs[i]);
    model->users++, made->link.owner = made;
    trl_link_init(&made->queue, made);
    trl_append(&made->client->requests, &made->link);
    *request = made;
    return TRILANE_OK;
}

static inline trilane_error trl_check_idle(const trilane_request *request) {
    if (!request) return trl_missing("request");
    if (!trl_is_linked(&request->queue)) return TRILANE_OK;
    return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "the request is open. Wait for its callback, or make "
                    "another request.");
}

static inline trilane_error trl_find_port(trilane_request *request, int is_output, size_t index,
                                          trl_port **port) {
    trilane_error error = trl_check_idle(request);
    if (error) return error;
    size_t count = is_output ? request->max_outputs : request->max_inputs;
    if (index >= count)
        return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "there is no %s %zu, since the request has %zu.",
                        is_output ? "output" : "input", index, count);
    *port = (is_output ? request->outputs : request->inputs) + index;
    return TRILANE_OK;
}

/* Makes room in the request's own memory, with half as much to spare if the limits allow. */
static inline trilane_error trl_reserve(trilane_client *client, trl_port *port, size_t size) {
    if (size <= port->home.room) return TRILANE_OK;
    trl_segment grown = {0, NULL, 0};
    size_t ample = trl_aligned(size + size / 2);
    trilane_error error = trl_check_client(client);
    if (error) return error;
    error = trl_attach(client, ample <= client->max_memory - client->memory ? ample : size, &grown);
    if (error) return error;
    trl_detach(client, &port->grown);
    port->grown = grown;
    port->home.segment = &port->grown, port->home.offset = 0, port->home.room = grown.size;
    return TRILANE_OK;
}

static inline trilane_error trl_check_room(size_t size, size_t room) {
    if (size <= room) return TRILANE_OK;
    return TRL_FAIL(TRILANE_INVALID_DATA, "the tensor needs %zu bytes, but its buffer has %zu from "
                    "that offset.", size, room);
}

static inline trilane_error trl_check_against(const trilane_tensor *spec,
                                              const trilane_tensor *given) {
    if (given->dtype != spec->dtype)
        return TRL_FAIL(TRILANE_INVALID_DATA, "input '%s' needs %s, got %s.", spec->name,
                        trilane_dtype_name(spec->dtype), trilane_dtype_name(given->dtype));
    if (spec->rank >= 0 && given->rank != spec->rank)
        return TRL_FAIL(TRILANE_INVALID_DATA, "input '%s' needs %d dimensions, got %d.", spec->name,
                        spec->rank, given->rank);
    for (int axis = 0; axis < spec->rank; axis++)
        if (spec->shape[axis] >= 0 && given->shape[axis] != spec->shape[axis])
            return TRL_FAIL(TRILANE_INVALID_DATA, "input '%s' needs %ld on axis %d, got %ld.",
                            spec->name, spec->shape[axis], axis, given->shape[axis]);
    return TRILANE_OK;
}

TRL_API trilane_error trilane_shape_input(trilane_request *request, size_t index,
                                          trilane_dtype dtype, int rank, const int64_t *shape) {
    trl_port *port = NULL;
    trilane_error error = trl_find_port(request, 0, index, &port);
    if (error) return error;
    if (rank < 0 || rank > TRILANE_MAX_RANK)
        return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "a rank is 0 to %d, got %d.", TRILANE_MAX_RANK,
                        rank);
    if (rank && !shape) return trl_missing("shape");
    trilane_tensor tensor = port->tensor;
    tensor.dtype = dtype, tensor.rank = rank;
    for (int axis = 0; axis < rank; axis++) tensor.shape[axis] = shape[axis];
    const trilane_tensor *spec = trilane_model_input(request->model, index);
    error = spec ? trl_check_against(spec, &tensor) : TRILANE_OK;
    if (error) return error;
    if (!trl_measure(&tensor))
        return TRL_FAIL(TRILANE_INVALID_DATA, "input %zu was given a negative dimension, too many "
                        "elements or an unknown type.", index);
    error = port->buffer ? trl_check_room(tensor.size, port->binding.room)
                         : trl_reserve(request->client, port, tensor.size);
    if (error) return error;
    port->tensor = tensor;
    trl_point(port);
    if (index >= request->input_count) request->input_count = index + 1;
    return TRILANE_OK;
}

/* Moves a port to `size` bytes of a buffer. With `takes_rest` its room reaches the buffer's end. */
static inline trilane_error trl_bind(trilane_request *request, trl_port *port,
                                     trilane_buffer *buffer, size_t offset, size_t size,
                                     int takes_rest) {
    if (buffer) {
        size_t whole = buffer->segment.size, rest = offset < whole ? whole - offset : 0;
        size_t step = request->model->output_count ? trilane_dtype_size(port->tensor.dtype) : 16;
        if (buffer->client != request->client)
            return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "the buffer belongs to another client.");
        if (offset > whole || (offset & (step - 1)))
            return TRL_FAIL(TRILANE_INVALID_DATA, "the offset must be a multiple of %zu within the "
                            "buffer's %zu bytes, got %zu.", step, whole, offset);
        trilane_error error = trl_check_room(size, rest);
        if (error) return error;
        port->binding.segment = &buffer->segment, port->binding.offset = offset;
        port->binding.room = takes_rest ? rest : size;
        buffer->users++;
    }
    trilane_buffer_free(port->buffer);
    port->buffer = buffer;
    trl_point(port);
    return TRILANE_OK;
}

TRL_API trilane_error trilane_bind_input(trilane_request *request, size_t index,
                                         trilane_buffer *buffer, size_t offset) {
    trl_port *port = NULL;
    trilane_error error = trl_find_port(request, 0, index, &port);
    if (!error && !buffer) error = trl_reserve(request->client, port, port->tensor.size);
    return error ? error : trl_bind(request, port, buffer, offset, port->tensor.size, 1);
}

TRL_API trilane_error trilane_bind_output(trilane_request *request, size_t index,
                                          trilane_buffer *buffer, size_t offset, size_t size) {
    trl_port *port = NULL;
    trilane_error error = trl_find_port(request, 1, index, &port);
    if (!error) error = trl_bind(request, port, buffer, offset, size, 0);
    if (!error) request->output_count = 0;
    return error;
}

TRL_API const trilane_tensor *trilane_input(const trilane_request *request, size_t index) {
    if (!request || index >= request->input_count) return NULL;
    return request->inputs[index].tensor.rank < 0 ? NULL : &request->inputs[index].tensor;
}

TRL_API const trilane_tensor *trilane_output(const trilane_request *request, size_t index) {
    return request && index < request->output_count ? &request->outputs[index].tensor : NULL;
}

/* ---- Running --------------------------------------------------------------------------------- */

TRL_API trilane_error trilane_set_priority(trilane_request *request, trilane_priority priority) {
    trilane_error error = request ? trl_check_priority(priority) : trl_missing("request");
    if (!error) request->priority = priority;
    return error;
}

TRL_API trilane_error trilane_set_timeout(trilane_request *request, double timeout_ms) {
    if (!request) return trl_missing("request");
    if (trl_nanoseconds(timeout_ms) <= 0)
        return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "a timeout is above 0 or TRILANE_FOREVER, got "
                        "%g.", timeout_ms);
    request->timeout = trl_nanoseconds(timeout_ms);
    return TRILANE_OK;
}

TRL_API trilane_error trilane_set_notimode(trilane_request *request, trilane_notimode notimode) {
    if (!request) return trl_missing("request");
    if (notimode != TRILANE_INTERRUPT && notimode != TRILANE_POLLING)
        return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "a notimode is TRILANE_INTERRUPT or "
                        "TRILANE_POLLING, got %d.", (int)notimode);
    request->notimode = notimode;
    return TRILANE_OK;
}

/* Forgets the last run. Outputs that spilled get room, so that the same sizes do not spill again.
 * If the limits allow none, they just do. */
static inline void trl_clear(trilane_request *request) {
    for (size_t i = 0; request->spill.data && i < request->output_count; i++)
        if (!request->outputs[i].buffer)
            trl_reserve(request->client, &request->outputs[i], request->outputs[i].tensor.size);
    trl_unmap(&request->spill);
    request->output_count = 0;
    memset(&request->timings, 0, sizeof request->timings);
}

static inline trl_writer trl_write_submit(trilane_request *request, uint64_t id, int64_t now) {
    trl_writer out = trl_begin_message(request->client, "submit", 9);
    trl_put_count(&out, id);
    trl_put_count(&out, request->model->id);
    trl_put_priority(&out, request->priority);
    trl_put_seconds(&out, now);
    if (request->timeout == TRL_NEVER) trl_put_nil(&out);
    else trl_put_seconds(&out, request->timeout);
    trl_put_count(&out, 1); /* The direct connection. */
    trl_put_nil(&out);      /* No byte of the status table. */
    trl_put_array(&out, request->input_count);
    for (size_t i = 0; i < request->input_count; i++) {
        const trl_port *port = &request->inputs[i];
        trl_put_array(&out, 4);
        trl_put_count(&out, trl_place_of(port)->segment->id);
        trl_put_count(&out, trl_place_of(port)->offset);
        trl_put_string(&out, trilane_dtype_name(port->tensor.dtype));
        trl_put_array(&out, (size_t)port->tensor.rank);
        for (int axis = 0; axis < port->tensor.rank; axis++)
            trl_put_count(&out, (uint64_t)port->tensor.shape[axis]);
    }
    trl_put_array(&out, request->max_outputs);
    for (size_t i = 0; i < request->max_outputs; i++) {
        const trl_port *port = &request->outputs[i];
        trl_put_array(&out, 4);
        trl_put_count(&out, trl_place_of(port)->segment->id);
        trl_put_count(&out, trl_place_of(port)->offset);
        trl_put_count(&out, trl_place_of(port)->room);
        trl_put_bool(&out, port->buffer != NULL);
    }
    return out;
}

/* Opens a request. Once this has succeeded, trl_end follows exactly once. */
static inline trilane_error trl_start(trilane_request *request, trilane_callback *callback,
                                      void *context) {
    trilane_error error = trl_check_idle(request);
    if (error) return error;
    trilane_client *client = request->client;
    trl_clear(request);
    error = trl_check_client(client);
    if (error) return error;
    for (size_t i = 0; i < request->input_count; i++)
        if (!trilane_input(request, i))
            return TRL_FAIL(TRILANE_INVALID_DATA, "input %zu, '%s', has no shape yet. Call "
                            "trilane_shape_input.", i, request->inputs[i].tensor.name);
    uint64_t id = ++client->last_id;
    int64_t now = trl_now();
    trl_writer out = trl_write_submit(request, id, now);
    error = trl_check_size(out);
    if (error) return error;

    request->callback = callback, request->context = context, request->has_ended = 0;
    request->deadline = request->timeout == TRL_NEVER ? TRL_NEVER : now + request->timeout;
    request->spin = request->priority == TRILANE_LOW ? TRL_SPIN_IF_ALONE : TRL_SPIN;
    if (request->notimode == TRILANE_INTERRUPT) request->spin = TRL_SLEEP;
    client->spinners[request->spin]++;
    trl_start_watching(client);
    /* Outcomes are looked up from the front, where a blocked caller's goes. */
    trl_append(callback ? &client->open : client->open.next, &request->queue);
    TRL_STORE(request->id, id);
    int cause = trl_transmit(client, client->direct, out, -1);
    if (!cause && TRL_LOAD(request->cancelled_id) == id) /* That `cancel` may have gone first. */
        cause = trl_transmit_id(client, client->direct, "cancel", id, -1);
    trl_lose_if(client, cause);
    return TRILANE_OK;
}

static inline trilane_error trl_result(const trilane_request *request) {
    return request->error ? TRL_FAIL(request->error, "%s", request->message) : TRILANE_OK;
}

TRL_API trilane_error trilane_run(trilane_request *request) {
    trilane_error error = trl_start(request, NULL, NULL);
    if (error) return error;
    trilane_client *client = request->client;
    /* The next packet is usually the outcome, and to wait for it in recvmsg saves a poll. */
    if (!request->spin && !client->is_lost && trl_receive(client, client->direct, 0) < 0)
        trl_lose(client);
    trl_wait(client, &request->has_ended, TRL_NEVER, request->spin);
    trl_set_timer(client);
    return trl_result(request);
}

TRL_API trilane_error trilane_submit(trilane_request *request, trilane_callback *callback,
                                     void *context) {
    trilane_error error =
        callback ? trl_start(request, callback, context) : trl_missing("callback");
    if (!error) trl_set_timer(request->client);
    return error;
}

TRL_API void trilane_cancel(trilane_request *request) {
    uint64_t id = request ? TRL_LOAD(request->id) : 0;
    if (!id || request->client->pid != getpid()) return;
    int sock = request->client->direct, saved = errno;
    uint64_t before = TRL_LOAD(request->cancelled_id);
    while (before < id && !__atomic_compare_exchange_n(&request->cancelled_id, &before, id, 0,
                                                       __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        continue;
    if (before < id && trl_transmit_id(request->client, sock, "cancel", id, -1))
        shutdown(sock, SHUT_RDWR); /* The client's own thread then finds the connection lost. */
    errno = saved;
}

TRL_API const trilane_timings *trilane_request_timings(const trilane_request *request) {
    return request ? &request->timings : NULL;
}

TRL_API void trilane_request_free(trilane_request *request) {
    if (!request) return;
    trilane_client *client = request->client;
    if (TRL_LOAD(request->id) && trl_is_usable(client)) {
        char message[TRL_MESSAGE_BYTES]; /* Losing the daemon meanwhile would replace it. */
        memcpy(message, trl_message, sizeof message);
        trilane_cancel(request);
        trl_wait(client, &request->has_ended, TRL_NEVER, TRL_SLEEP);
        memcpy(trl_message, message, sizeof message);
    }
    if (trl_is_linked(&request->queue) && request->has_ended) client->ended_count--;
    trl_remove(&request->queue);
    if (trl_is_usable(client)) trl_set_timer(client);
    for (size_t i = 0; i < request->max_inputs + request->max_outputs; i++) {
        trl_detach(client, &request->inputs[i].grown);
        trilane_buffer_free(request->inputs[i].buffer);
    }
    trl_detach(client, &request->block);
    trl_unmap(&request->spill);
    trilane_model_free(request->model);
    trl_remove(&request->link);
    free(request);
}

TRL_API trilane_error trilane_dispatch(trilane_client *client, double wait_ms) {
    int64_t span = trl_nanoseconds(wait_ms);
    trilane_error error = trl_check_process(client);
    if (error) return error;
    if (span < 0) return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "wait_ms is negative.");
    int waits = span && (span != TRL_NEVER || trl_is_linked(&client->open));
    trl_spin spin = client->spinners[TRL_SPIN_IF_ALONE] ? TRL_SPIN_IF_ALONE : TRL_SLEEP;
    if (client->spinners[TRL_SPIN]) spin = TRL_SPIN;
    trl_wait(client, &client->ended_count, waits ? trl_after(span) : 0, spin);
    /* Everything is read, since an edge-triggered caller hears of it only once. */
    for (int i = 0, got = 0; i < 2 && !client->is_lost; i++) {
        do got = trl_receive(client, i ? client->lifeline : client->direct, MSG_DONTWAIT);
        while (got > 0);
        if (got < 0) trl_lose(client);
    }
    /* Requests that callbacks start and that end meanwhile wait for the next call. */
    client->dispatching++;
    for (size_t left = client->ended_count; client->ended_count && !client->is_closed; left--) {
        if (!left && !client->is_lost) break;
        trilane_request *request = (trilane_request *)client->ended.next->owner;
        trl_remove(&request->queue);
        client->ended_count--;
        request->callback(request, trl_result(request), request->context);
    }
    client->dispatching--;
    if (client->is_closed) {
        trilane_close(client);
        return TRILANE_OK;
    }
    if (client->ended_count) client->timer_at = 0; /* That too must be a new edge. */
    trl_set_timer(client);
    return client->is_lost ? trl_lose(client) : TRILANE_OK;
}

TRL_API int trilane_fd(const trilane_client *client) { return client ? client->poller : -1; }

/* ---- Connecting ------------------------------------------------------------------------------ */

#ifndef TRL_SYSTEM_ADDRESS /* The tests have folders of their own. */
#define TRL_SYSTEM_ADDRESS "/run/trilane"
#define TRL_TEMPORARY_FOLDER "/tmp"
#endif

typedef struct trl_address {
    char folder[108];
    int is_private; /* It must belong to this user to be trusted. */
} trl_address;

static inline const char *trl_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Finds the addresses to try, as docs/daemon.md has them. The second may be empty. */
static inline trilane_error trl_find_addresses(const char *given, trl_address addresses[2]) {
    const size_t room = sizeof addresses->folder - strlen("/lifeline");
    int fits;
    memset(addresses, 0, 2 * sizeof *addresses);
    if (!given) given = trl_variable("TRILANE_ADDRESS");
    if (given) {
        const char *home = strncmp(given, "~/", 2) ? NULL : trl_variable("HOME");
        if (!*given || strstr(given, "://"))
            return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "the address must be the directory of the "
                            "daemon's sockets, got '%s'.", given);
        fits = trl_path(addresses->folder, room, "%s%s", home ? home : "", given + (home != NULL));
    } else {
        /* After `su`, the variable may still name the first user's directory. */
        const char *parent = trl_variable("XDG_RUNTIME_DIR");
        struct stat found;
        if (!parent || stat(parent, &found) || !S_ISDIR(found.st_mode) || found.st_uid != geteuid())
            parent = TRL_TEMPORARY_FOLDER;
        fits = trl_path(addresses[0].folder, room, "%s/trilane-%u", parent, geteuid());
        addresses[0].is_private = 1;
        trl_path(addresses[1].folder, room, TRL_SYSTEM_ADDRESS);
    }
    if (fits) return TRILANE_OK;
    return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "the address %s... is too long for a socket's path, "
                    "which leaves it %zu bytes.", addresses->folder, room - 1);
}

static inline trilane_error trl_check_owner(const trl_address *address, int sock) {
    uint32_t peer[3] = {0, 0, 0}; /* Its process, user and group. */
    socklen_t size = sizeof peer;
    struct stat found;
    if (getsockopt(sock, SOL_SOCKET, TRL_SO_PEERCRED, peer, &size) ||
        trl_lstat(address->folder, &found))
        return TRL_FAIL(TRILANE_UNAVAILABLE, "cannot tell who owns %s: %s.", address->folder,
                        strerror(errno));
    uid_t owner = found.st_uid == geteuid() ? peer[1] : found.st_uid;
    if (owner == geteuid()) return TRILANE_OK;
    return TRL_FAIL(TRILANE_PERMISSION_DENIED, "%s should be this user's own, but belongs to user "
                    "%u. Set TRILANE_ADDRESS to another directory.", address->folder, owner);
}

/* Connects to the socket `lifeline`. While the daemon's queue is full, that gives EAGAIN. */
static inline trilane_error trl_dial(trilane_client *client, const trl_address *address,
                                     int *sock) {
    struct sockaddr_un name;
    int cause = EAGAIN;
    memset(&name, 0, sizeof name);
    name.sun_family = AF_UNIX;
    trl_path(name.sun_path, sizeof name.sun_path, "%s/lifeline", address->folder);
    *sock = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*sock < 0) return trl_system_failure("make a socket");
    for (int64_t until = trl_after(client->tick * TRL_TICKS);;) {
        cause = connect(*sock, (struct sockaddr *)&name, sizeof name) ? errno : 0;
        if ((cause != EAGAIN && cause != EINTR) || trl_now() >= until) break;
        trl_poll(NULL, 0, trl_after(TRL_RETRY_NS));
    }
    trilane_error error = TRILANE_OK;
    if (cause == EACCES || cause == EPERM)
        error = TRL_FAIL(TRILANE_PERMISSION_DENIED, "this user may not use the daemon at %s. Its "
                         "operator can share it with `trilane serve --group`.", address->folder);
    else if (cause == ENOENT || cause == ECONNREFUSED || cause == ENOTDIR)
        error = TRL_FAIL(TRILANE_UNAVAILABLE, "no daemon is serving at %s. Start one with `trilane "
                         "serve`.", address->folder);
    else if (cause)
        error = TRL_FAIL(TRILANE_UNAVAILABLE, "cannot reach the daemon at %s: %s.", address->folder,
                         strerror(cause));
    else if (address->is_private)
        error = trl_check_owner(address, *sock);
    if (error) close(*sock), *sock = -1;
    return error;
}

/* Dials the first address that has a daemon. Otherwise the more telling error counts. */
static inline trilane_error trl_dial_any(trilane_client *client, const trl_address addresses[2],
                                         const trl_address **chosen) {
    char first_message[TRL_MESSAGE_BYTES];
    trilane_error first = trl_dial(client, *chosen = addresses, &client->lifeline);
    if (!first || !*addresses[1].folder) return first;
    memcpy(first_message, trl_message, sizeof first_message);
    trilane_error second = trl_dial(client, *chosen = addresses + 1, &client->lifeline);
    if (second != TRILANE_UNAVAILABLE) return second;
    if (first != TRILANE_UNAVAILABLE) return TRL_FAIL(first, "%s", first_message);
    return TRL_FAIL(first, "no daemon is serving at %s or %s. Start one with `trilane serve`.",
                    addresses[0].folder, addresses[1].folder);
}

static inline void trl_put_token(trl_writer *out, const unsigned char *token) {
    trl_put_tag(out, 0xc4, TRL_TOKEN_BYTES, 1);
    trl_put(out, token, TRL_TOKEN_BYTES);
}

/* Says `hello` on the lifeline, and once that is welcome, `join` on the direct connection. */
static inline trilane_error trl_greet(trilane_client *client, const trl_address *address,
                                      const char *given_name) {
    unsigned char token[TRL_TOKEN_BYTES] = {0};
    char name[TRL_NAME_BYTES];
    while (trl_syscall(SYS_getrandom, token, sizeof token, 0L) < 0)
        if (errno != EINTR) return trl_system_failure("get random bytes");
    trl_copy_text(name, sizeof name, TRL_NAME_CHARS, trl_text_of(given_name));
    trl_writer out = trl_begin(client->outgoing, sizeof client->outgoing, "hello", 4);
    trl_put_count(&out, 1);
    trl_put_token(&out, token);
    trl_put_string(&out, name);
    trl_put_array(&out, 1);
    trl_put_string(&out, "types"); /* For complex numbers. */
    int status_table = trl_fixed_memfd("trilane-status", 65536);
    if (status_table < 0) return trl_system_failure("make shared memory");
    trl_send(client, client->lifeline, out, status_table);
    close(status_table);
    trl_start_watching(client);
    trl_wait(client, &client->is_welcome, TRL_NEVER, TRL_SLEEP);
    if (client->is_lost) return TRL_FAIL(client->refusal, "%s", client->reason);

    trilane_error error = trl_dial(client, address, &client->direct);
    if (error) return error;
    long time_value[2] = {client->tick / 1000000000, client->tick % 1000000000 / 1000};
    if (setsockopt(client->direct, SOL_SOCKET, TRL_SO_RCVTIMEO, time_value, sizeof time_value) ||
        fcntl(client->direct, F_SETFL, 0))
        return trl_system_failure("set a socket's timeout");
    out = trl_begin(client->outgoing, sizeof client->outgoing, "join", 2);
    trl_put_token(&out, token);
    trl_put_count(&out, 1);
    return trl_send(client, client->direct, out, -1);
}

static inline trilane_error trl_make_poller(trilane_client *client) {
    client->poller = epoll_create1(EPOLL_CLOEXEC);
    if (client->poller < 0) return trl_system_failure("make an epoll");
    client->timer =
        (int)trl_syscall(SYS_timerfd_create, (long)TRL_CLOCK_MONOTONIC, (long)TRL_O_CLOEXEC);
    if (client->timer < 0) return trl_system_failure("make a timer");
    int watched[3] = {client->lifeline, client->direct, client->timer};
    for (int i = 0; i < 3; i++) {
        struct epoll_event event;
        memset(&event, 0, sizeof event);
        event.events = EPOLLIN;
        if (epoll_ctl(client->poller, EPOLL_CTL_ADD, watched[i], &event))
            return trl_system_failure("watch a descriptor");
    }
    return TRILANE_OK;
}

/* Makes one attempt to connect. */
static inline trilane_error trl_connect(const trl_address addresses[2], const char *name,
                                        int64_t patience, trilane_client **client) {
    const trl_address *address = addresses;
    trilane_client *made = (trilane_client *)calloc(1, sizeof *made);
    if (!made) return trl_system_failure("make a client");
    made->lifeline = made->direct = made->poller = made->timer = -1;
    made->pid = getpid(), made->refusal = TRILANE_UNAVAILABLE;
    if (patience == TRL_NEVER) patience /= 4; /* Decades, which can still be added to a time. */
    made->tick = (patience ? patience : 10000000000) / TRL_TICKS;
    if (made->tick < 1000) made->tick = 1000; /* A socket takes a shorter timeout for none. */
    trl_link_init(&made->models, NULL);
    trl_link_init(&made->buffers, NULL);
    trl_link_init(&made->requests, NULL);
    trl_link_init(&made->open, NULL);
    trl_link_init(&made->ended, NULL);

    trilane_error error = trl_dial_any(made, addresses, &address);
    memcpy(made->address, address->folder, sizeof made->address);
    if (!error) error = trl_greet(made, address, name);
    if (!error) error = trl_make_poller(made);
    if (error) trilane_close(made);
    else *client = made;
    return error;
}

TRL_API trilane_error trilane_connect(const trilane_client_options *options,
                                      trilane_client **client) {
    static const trilane_client_options defaults = {NULL, NULL, 0, 0};
    trl_address addresses[2];
    if (!client) return trl_missing("place for the client");
    *client = NULL;
    if (!options) options = &defaults;
    int64_t span = trl_nanoseconds(options->wait_ms);
    int64_t patience = trl_nanoseconds(options->patience_ms);
    if (span < 0 || patience < 0)
        return TRL_FAIL(TRILANE_INVALID_ARGUMENT, "wait_ms or patience_ms is negative.");
    trilane_error error = trl_check_name("name", options->name);
    if (!error) error = trl_find_addresses(options->address, addresses);
    if (error) return error;

    /* A daemon that is ending may still accept a connection, so the greeting is repeated too. */
    const char *name = options->name ? options->name : trl_program_name;
    for (int64_t until = trl_after(span);; trl_poll(NULL, 0, trl_after(TRL_RETRY_NS))) {
        error = trl_connect(addresses, name, patience, client);
        int may_pass = error == TRILANE_UNAVAILABLE || error == TRILANE_PERMISSION_DENIED;
        if (!may_pass || trl_now() >= until) return error;
    }
}

TRL_API void trilane_close(trilane_client *client) {
    if (!client) return;
    client->is_closed = 1;
    if (client->dispatching) return; /* trilane_dispatch does the rest, after the callback. */
    /* Closing alone would not end the connection while a child has a copy of the descriptor. */
    if (client->lifeline >= 0 && trl_is_usable(client)) shutdown(client->lifeline, SHUT_RDWR);
    client->is_lost = 1;
    while (trl_is_linked(&client->requests))
        trilane_request_free((trilane_request *)client->requests.next->owner);
    while (trl_is_linked(&client->models))
        trilane_model_free((trilane_model *)client->models.next->owner);
    while (trl_is_linked(&client->buffers))
        trilane_buffer_free((trilane_buffer *)client->buffers.next->owner);
    trl_close_fd(client->poller);
    trl_close_fd(client->timer);
    trl_close_fd(client->direct);
    trl_close_fd(client->lifeline);
    free(client);
}

#ifdef __cplusplus
}
#endif
#pragma GCC diagnostic pop

#endif /* TRILANE_H */
