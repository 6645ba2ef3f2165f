/* Constraints, callbacks, cancellation, signals and processes. */

#include "cases.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/time.h>

static int is_readable(trilane_client *client) {
    return poll(&(struct pollfd){trilane_fd(client), POLLIN, 0}, 1, 0);
}

CASE(times_out) {
    trilane_client *client = connected(0);
    trilane_request *work = work_of(client, ENDLESS);
    Ending ending = {0};
    double bad[] = {0, -2, -0.5, __builtin_nan("")};
    for (int i = 0; i < 4; i++)
        FAILS(trilane_set_timeout(work, bad[i]), TRILANE_INVALID_ARGUMENT, "");
    OK(trilane_set_timeout(work, 30));
    FAILS(trilane_run(work), TRILANE_TIMEOUT, "timeout of 30 ms");
    const trilane_timings *timings = trilane_request_timings(work);
    CHECK(timings->queue_ms + timings->run_ms + timings->paused_ms >= 29);
    OK(trilane_submit(work, note_ending, &ending));
    OK(poll_for(client, &ending));
    CHECK(ending.error == TRILANE_TIMEOUT && strstr(ending.message, "30 ms"));
    OK(trilane_set_timeout(work, __builtin_inf()));
    set_work(work, QUICK);
    OK(trilane_run(work));
    trilane_close(client);
}

CASE(preempts_and_cancels) {
    trilane_client *client = connected(0);
    trilane_request *work = work_of(client, ENDLESS), *add = request_of(client, "add.onnx");
    Ending ending = {0};
    trilane_cancel(work); /* It is not open, and its next run must not be affected. */
    OK(trilane_set_priority(work, TRILANE_LOW));
    OK(trilane_set_priority(add, TRILANE_HIGH));
    OK(trilane_submit(work, note_ending, &ending));
    pause_at("submitted");
    check_adds(add, 0);
    FAILS(trilane_run(work), TRILANE_INVALID_ARGUMENT, "is open");
    FAILS(trilane_submit(work, note_ending, &ending), TRILANE_INVALID_ARGUMENT, "is open");
    FAILS(trilane_shape_input(work, 0, TRILANE_FLOAT32, SHAPE(1)), TRILANE_INVALID_ARGUMENT,
          "open");
    FAILS(trilane_bind_output(work, 0, NULL, 0, 0), TRILANE_INVALID_ARGUMENT, "is open");
    OK(trilane_dispatch(client, 0.5));
    CHECK(!ending.calls);
    trilane_cancel(work), trilane_cancel(work);
    OK(trilane_dispatch(client, TRILANE_FOREVER));
    CHECK(ending.calls == 1 && ending.error == TRILANE_CANCELLED &&
          strstr(ending.message, "cancel"));
    CHECK(trilane_request_timings(work)->preemptions >= 1);
    OK(trilane_dispatch(client, TRILANE_FOREVER)); /* Nothing is open. */
    set_work(work, QUICK);
    OK(trilane_run(work));
    CHECK(ending.calls == 1 && trilane_request_timings(work)->cores == 1);
    trilane_close(client);
}

static long sleeps_in_runs(trilane_request *request, trilane_notimode notimode) {
    struct rusage before, after;
    OK(trilane_set_notimode(request, notimode));
    getrusage(RUSAGE_SELF, &before);
    for (int i = 0; i < 20; i++) OK(trilane_run(request));
    getrusage(RUSAGE_SELF, &after);
    return after.ru_nvcsw - before.ru_nvcsw;
}

CASE(polls_without_sleeping) {
    trilane_client *client = connected(0);
    trilane_request *request = request_of(client, "sleep");
    Ending ending = {0};
    input_of(request, 0)[0] = 5;
    CHECK(sleeps_in_runs(request, TRILANE_INTERRUPT) > 0);
    CHECK(sleeps_in_runs(request, TRILANE_POLLING) < 10);
    OK(trilane_set_priority(request, TRILANE_LOW));
    OK(trilane_submit(request, note_ending, &ending));
    OK(trilane_dispatch(client, TRILANE_FOREVER));
    CHECK(ending.calls == 1 && !ending.error);
    trilane_close(client);
}

static int runs_left;

static void add_again(trilane_request *request, trilane_error error, void *sum) {
    OK(error);
    CHECK(output_of(request, 0)[0] == input_of(request, 0)[0] + 1);
    ++*(int *)sum, input_of(request, 0)[0] += 1000;
    if (runs_left-- > 0) OK(trilane_submit(request, add_again, sum));
}

/* More are open than a socket's buffer holds, and the descriptor is watched for edges only. */
CASE(calls_each_callback_once) {
    trilane_client *client = connected(0);
    trilane_model *model;
    trilane_request *request;
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int ended = 0, poller = epoll_create1(0);
    CHECK(!epoll_ctl(poller, EPOLL_CTL_ADD, trilane_fd(client), &event));
    OK(trilane_model_open(client, "add", NULL, &model));
    runs_left = 400;
    for (int i = 0; i < 600; i++) {
        OK(trilane_request_new(model, &request));
        OK(trilane_set_timeout(request, TRILANE_FOREVER));
        input_of(request, 0)[0] = (float)i;
        OK(trilane_submit(request, add_again, &ended));
    }
    CHECK(!ended);
    while (ended < 1000)
        if (epoll_wait(poller, &event, 1, -1) > 0) OK(trilane_dispatch(client, 0));
    OK(trilane_dispatch(client, 0));
    CHECK(ended == 1000);
    close(poller);
    trilane_close(client);
}

CASE(keeps_outcomes_that_come_during_a_run) {
    trilane_client *client = connected(TRILANE_FOREVER);
    trilane_request *first = request_of(client, "add"), *second = request_of(client, "add");
    trilane_request *freed = request_of(client, "add"), *work = work_of(client, ENDLESS);
    Ending ending = {0}, never = {0};
    CHECK(!is_readable(client));
    OK(trilane_submit(first, note_ending, &ending));
    OK(trilane_submit(freed, note_ending, &never));
    check_adds(second, 0); /* The one core runs them in order. */
    CHECK(!ending.calls);
    trilane_request_free(freed);
    OK(poll_for(client, &ending));
    CHECK(!is_readable(client));
    OK(trilane_submit(work, note_ending, &never));
    trilane_request_free(work);
    check_adds(second, 1);
    OK(trilane_dispatch(client, 0));
    CHECK(ending.calls == 1 && !never.calls && !is_readable(client));
    trilane_close(client);
}

static void do_everything(trilane_request *request, trilane_error error, void *client) {
    OK(error);
    check_adds(request, 5);
    trilane_request_free(request);
    check_adds(request_of(client, "add.onnx"), 6);
    OK(trilane_dispatch(client, 0));
    trilane_close(client);
    runs_left--;
}

CASE(lets_a_callback_do_anything) {
    trilane_client *client = connected(0);
    trilane_request *request = request_of(client, "add");
    runs_left = 1;
    OK(trilane_submit(request, do_everything, client));
    OK(trilane_dispatch(client, TRILANE_FOREVER));
    CHECK(!runs_left);
}

static trilane_request *volatile to_cancel;
static volatile sig_atomic_t signals;

static void on_signal(int number) {
    signals = 1;
    if (number == SIGINT) trilane_cancel(to_cancel);
}

static void interrupt_often(long every_us) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_signal}, NULL); /* No SA_RESTART. */
    setitimer(ITIMER_REAL, &(struct itimerval){{0, every_us}, {0, every_us}}, NULL);
}

CASE(survives_signals) {
    interrupt_often(300);
    trilane_client *client = connected(0);
    trilane_request *add = request_of(client, "add.onnx"), *nap = request_of(client, "sleep");
    Ending ending = {0};
    for (int i = 0; i < 200; i++) check_adds(add, (float)i);
    input_of(nap, 0)[0] = 20;
    OK(trilane_submit(nap, note_ending, &ending));
    OK(trilane_dispatch(client, TRILANE_FOREVER));
    CHECK(ending.calls == 1 && !ending.error && signals);
    interrupt_often(0);
    trilane_close(client);
}

CASE(is_cancelled_by_a_signal) {
    trilane_client *client = connected(0);
    to_cancel = work_of(client, ENDLESS);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);
    CHECK(trilane_run(to_cancel) == TRILANE_CANCELLED);
    trilane_close(client);
}

/* The test freezes the daemon, and then asks for one of these calls, most amid signals. */
CASE(meets_a_frozen_daemon) {
    const char *call = arguments[0];
    trilane_client *client = connected(0), *other;
    trilane_request *work = work_of(client, ENDLESS);
    trilane_model *model;
    trilane_buffer *buffer;
    trilane_error error = TRILANE_OK;
    Ending ending = {0};
    /* This is what a patience_ms of 100 sets. A busy machine could have missed that until now. */
    client->tick = 20000000;
    setsockopt(client->direct, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 20000}, 16);
    pause_at("ready");
    if (strcmp(call, "timeout")) interrupt_often(1000);
    if (!strcmp(call, "connect"))
        error = trilane_connect(&(trilane_client_options){.patience_ms = 100}, &other);
    if (!strcmp(call, "load")) error = trilane_model_load(client, "add.onnx", NULL, &model);
    if (!strcmp(call, "timeout")) OK(trilane_set_timeout(work, 1));
    if (!strcmp(call, "timeout") || !strcmp(call, "run")) error = trilane_run(work);
    if (!strcmp(call, "poll") || !strcmp(call, "free"))
        OK(trilane_submit(work, note_ending, &ending));
    if (!strcmp(call, "poll")) error = poll_for(client, &ending);
    if (!strcmp(call, "free")) {
        error = trilane_run(NULL);
        trilane_request_free(work);
        FAILS(error, TRILANE_INVALID_ARGUMENT, "is NULL"); /* Freeing leaves the message alone. */
        error = trilane_dispatch(client, 0);
    }
    while (!strcmp(call, "attach") && !error) error = trilane_buffer_new(client, 1, &buffer);
    FAILS(error, TRILANE_UNAVAILABLE, "has not responded for 100 ms");
    interrupt_often(0);
    trilane_close(client);
}

CASE(waits_for_a_busy_daemon) {
    trilane_client *client = connected(5000);
    trilane_request *nap = request_of(client, "sleep");
    input_of(nap, 0)[0] = 5500;
    OK(trilane_run(nap));
    trilane_close(client);
}

/* Lets twice the patience pass, in ticks, with time for each sign of life to come. */
static trilane_error pass_ticks(trilane_client *client) {
    trilane_error error = TRILANE_OK;
    for (int i = 0; i < 2 * TRL_TICKS && !error; i++) {
        client->next_tick = 0;
        do error = trilane_dispatch(client, 1);
        while (client->probe && !error);
    }
    return error;
}

/* To stop a worker may take longer than a short patience. The daemon knows of no deadline here. */
CASE(waits_a_while_for_a_late_outcome) {
    for (int cancels = 0; cancels < 2; cancels++) {
        trilane_client *client = connected(60000);
        trilane_request *nap = request_of(client, "sleep");
        Ending ending = {0};
        input_of(nap, 0)[0] = 1e6;
        OK(trilane_submit(nap, note_ending, &ending));
        if (cancels) nap->cancelled_id = nap->id;
        else nap->deadline = trl_now();
        OK(pass_ticks(client));
        nap->deadline -= TRL_GRACE_NS;
        FAILS(pass_ticks(client), TRILANE_UNAVAILABLE, "has not responded");
        CHECK(ending.calls == 1);
        trilane_close(client);
    }
}

CASE(forks_and_execs) {
    int before = count_descriptors(), status;
    char count[16];
    trilane_client *client = connected(0);
    trilane_request *add = request_of(client, "add"), *work = work_of(client, ENDLESS);
    Ending ending = {0};
    CHECK(count_descriptors() == before + 4);
    OK(trilane_set_priority(add, TRILANE_HIGH));
    OK(trilane_submit(work, note_ending, &ending));
    if (!fork()) {
        FAILS(trilane_run(add), TRILANE_INVALID_ARGUMENT, "fork");
        FAILS(trilane_dispatch(client, 0), TRILANE_INVALID_ARGUMENT, "fork");
        trilane_cancel(work);
        trilane_request_free(add);
        trilane_close(client);
        CHECK(count_descriptors() == before);
        add = request_of(connected(0), "add");
        OK(trilane_set_priority(add, TRILANE_HIGH));
        check_adds(add, 1);
        snprintf(count, sizeof count, "%d", before);
        execl("/proc/self/exe", "cases", "has_descriptors", count, (char *)NULL);
        _exit(1);
    }
    CHECK(wait(&status) > 0 && status == 0);
    check_adds(add, 2);
    OK(trilane_dispatch(client, 0));
    CHECK(!ending.calls);
    trilane_close(client);
}

CASE(has_descriptors) { CHECK(count_descriptors() == atoi(arguments[0])); }
