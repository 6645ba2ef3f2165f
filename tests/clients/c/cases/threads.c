/* What the header allows to threads. */

#include "cases.h"

#include <pthread.h>
#include <sched.h>

#define THREADS 4

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static trilane_client *common;
static int is_over;

static void in_threads(void *(*run)(void *)) {
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, run, (void *)i));
    for (size_t i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void *use_own_client(void *number) {
    trilane_client *client = connected(0);
    trilane_request *request = request_of(client, "add.onnx");
    trilane_model *model;
    char name[32];
    snprintf(name, sizeof name, "absent %zu", (size_t)number);
    for (size_t i = 0; i < 50; i++) {
        CHECK(trilane_model_open(client, name, NULL, &model) == TRILANE_INVALID_ARGUMENT);
        sched_yield();
        CHECK(strstr(trilane_message(), name) != NULL);
        check_adds(request, (float)(100 * (size_t)number + i));
    }
    trilane_close(client);
    return NULL;
}

CASE(each_has_its_own_client) { in_threads(use_own_client); }

static void *use_common_client(void *number) {
    trilane_request *request = NULL;
    for (size_t i = 0; i < 50; i++) {
        pthread_mutex_lock(&mutex);
        if (!request) request = request_of(common, "add");
        check_adds(request, (float)(100 * (size_t)number + i));
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

CASE(share_a_client_under_a_mutex) {
    common = connected(0);
    in_threads(use_common_client);
    trilane_close(common);
}

static void *keep_cancelling(void *request) {
    while (!__atomic_load_n(&is_over, __ATOMIC_RELAXED)) trilane_cancel(request), sched_yield();
    return NULL;
}

/* The cancels come at every stage of a run. Each run sends only one, so none may get lost. */
CASE(cancel_from_others) {
    trilane_client *client = connected(0);
    trilane_request *work = work_of(client, ENDLESS), *queued = work_of(client, ENDLESS);
    pthread_t threads[2];
    Ending never = {0};
    OK(trilane_submit(work, note_ending, &never));
    for (int i = 0; i < 2; i++) CHECK(!pthread_create(&threads[i], NULL, keep_cancelling, queued));
    for (int i = 0; i < 200; i++) CHECK(trilane_run(queued) == TRILANE_CANCELLED);
    __atomic_store_n(&is_over, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    trilane_close(client);
}
