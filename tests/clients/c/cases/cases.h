/* The cases that the tests run, as `cases NAME ARGUMENTS...`. They are spread over several files of
 * one program, which pass handles and messages to each other. */

#define _GNU_SOURCE

/* No test may reach a daemon that the machine's user has. */
#define TRL_SYSTEM_ADDRESS "system"
#define TRL_TEMPORARY_FOLDER "temporary"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <trilane.h>
#include <unistd.h>

#define CASE(name)                                                                            \
    static void name(void);                                                                   \
    __attribute__((constructor)) static void offer_##name(void) { offer(#name, name); }       \
    static void name(void)

#define CHECK(holds) check(holds, #holds, __FILE__, __LINE__)
#define OK(call) CHECK((call) == TRILANE_OK)
#define FAILS(call, error, words) CHECK((call) == (error) && strstr(trilane_message(), words))
#define SHAPE(...) \
    (int)(sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t)), (int64_t[]) { __VA_ARGS__ }

#define QUICK 4      /* Sizes for work.onnx. */
#define ENDLESS 3072

typedef struct Ending {
    int calls;
    trilane_error error;
    char message[1024];
} Ending;

extern char **arguments;

void offer(const char *name, void (*run)(void));
void check(int holds, const char *text, const char *file, int line);
/* Prints a line, and waits for the test to answer with one. */
void pause_at(const char *line);
int count_descriptors(void);

trilane_client *connected(double patience_ms);
/* Makes a request without a timeout, of a file if the name has a dot, or of an installed model. */
trilane_request *request_of(trilane_client *client, const char *name);
trilane_request *work_of(trilane_client *client, int64_t size);
void set_work(trilane_request *request, int64_t size);
/* Runs a request of a model that adds 1 to four floats, and checks the result. */
void check_adds(trilane_request *request, float first);
void note_ending(trilane_request *request, trilane_error error, void *ending);
/* Dispatches whenever trilane_fd is readable, until the request has ended. */
trilane_error poll_for(trilane_client *client, const Ending *ending);

float *input_of(trilane_request *request, size_t index);
const float *output_of(trilane_request *request, size_t index);
