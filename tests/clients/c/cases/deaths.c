/* Workers and daemons that die, and daemons that talk nonsense. */

#include "cases.h"

CASE(outlives_a_worker) {
    trilane_client *client = connected(0);
    trilane_request *work = work_of(client, ENDLESS);
    FAILS(trilane_run(work), TRILANE_OPERATION_FAILED, "worker");
    set_work(work, QUICK);
    OK(trilane_run(work));
    trilane_close(client);
}

static void check_is_lost(trilane_client *client, trilane_request *request) {
    trilane_model *model;
    trilane_buffer *buffer;
    FAILS(trilane_run(request), TRILANE_UNAVAILABLE, "the daemon at");
    CHECK(trilane_submit(request, note_ending, NULL) == TRILANE_UNAVAILABLE);
    CHECK(trilane_model_open(client, "add", NULL, &model) == TRILANE_UNAVAILABLE);
    CHECK(trilane_buffer_new(client, 1, &buffer) == TRILANE_UNAVAILABLE);
    CHECK(trilane_dispatch(client, TRILANE_FOREVER) == TRILANE_UNAVAILABLE);
    input_of(request, 0)[0] = 1; /* Its memory is still there. */
    trilane_cancel(request);
    trilane_request_free(request);
    trilane_close(client);
}

/* The daemon ends while one client blocks, one has callbacks due, and three are idle. */
CASE(outlives_a_daemon) {
    trilane_client *blocking = connected(0), *polling = connected(TRILANE_FOREVER), *idle[3];
    trilane_request *blocked = work_of(blocking, ENDLESS), *queued = work_of(polling, ENDLESS);
    trilane_request *done = request_of(polling, "add.onnx"), *unused[3];
    trilane_buffer *buffer;
    Ending finished = {0}, failed = {0};
    for (int i = 0; i < 3; i++) unused[i] = request_of(idle[i] = connected(0), "add.onnx");
    OK(trilane_submit(done, note_ending, &finished));
    CHECK(poll(&(struct pollfd){trilane_fd(polling), POLLIN, 0}, 1, -1) == 1);
    OK(trilane_set_priority(queued, TRILANE_LOW));
    OK(trilane_submit(queued, note_ending, &failed));
    OK(trilane_set_priority(blocked, TRILANE_HIGH));
    CHECK(trilane_run(blocked) == TRILANE_UNAVAILABLE);
    pause_at("unavailable");

    CHECK(poll_for(polling, &failed) == TRILANE_UNAVAILABLE);
    CHECK(failed.calls == 1 && failed.error == TRILANE_UNAVAILABLE && *failed.message);
    CHECK(finished.calls == 1 && !finished.error && output_of(done, 0)[0] == 1);
    CHECK(poll(&(struct pollfd){trilane_fd(idle[0]), POLLIN, 0}, 1, -1) == 1);
    CHECK(trilane_dispatch(idle[0], 0) == TRILANE_UNAVAILABLE);
    /* The other two find out by sending, which must raise no SIGPIPE. */
    CHECK(trilane_buffer_new(idle[1], 1, &buffer) == TRILANE_UNAVAILABLE);
    for (int i = 0; i < 3; i++) check_is_lost(idle[i], unused[i]);
    check_is_lost(blocking, blocked), check_is_lost(polling, queued);

    OK(trilane_connect(&(trilane_client_options){.wait_ms = 60000}, &blocking));
    check_adds(request_of(blocking, "add.onnx"), 0);
    trilane_close(blocking);
}

static volatile unsigned char sink;

/* Reads every byte that a tensor claims to have. */
static void touch(const trilane_tensor *tensor) {
    sink = (unsigned char)(strlen(tensor->name) + strlen(tensor->layout));
    CHECK(tensor->rank <= TRILANE_MAX_RANK && trilane_dtype_size(tensor->dtype));
    if (!tensor->data) return;
    size_t size = trilane_dtype_size(tensor->dtype);
    CHECK((uintptr_t)tensor->data % size == 0);
    for (int axis = 0; axis < tensor->rank; axis++) size *= (size_t)tensor->shape[axis];
    CHECK(size == tensor->size);
    for (size_t at = 0; at < size; at += 64) sink = ((unsigned char *)tensor->data)[at];
    if (size) sink = ((unsigned char *)tensor->data)[size - 1];
}

static trilane_error run_with(trilane_client *client, trilane_request *request, int64_t count,
                              int64_t other_count, int submits) {
    Ending ending = {0};
    trilane_error error = trilane_shape_input(request, 0, TRILANE_FLOAT32, SHAPE(count));
    if (!error) error = trilane_shape_input(request, 1, TRILANE_FLOAT32, SHAPE(other_count));
    if (!error)
        error = submits ? trilane_submit(request, note_ending, &ending) : trilane_run(request);
    if (!error && submits) poll_for(client, &ending), error = ending.error;
    for (size_t i = 0; trilane_output(request, i); i++) touch(trilane_output(request, i));
    return error;
}

/* For each line of input, this has a talk that brings every kind of answer, and prints its end. */
CASE(talks) {
    for (int descriptors = count_descriptors(); getchar() == '\n';) {
        trilane_client *client;
        trilane_model *model = NULL;
        trilane_request *request = NULL;
        trilane_error error =
            trilane_connect(&(trilane_client_options){.patience_ms = 60000}, &client);
        if (!error) error = trilane_model_load(client, "external.onnx", NULL, &model);
        for (size_t i = 0; trilane_model_input(model, i); i++) touch(trilane_model_input(model, i));
        for (size_t i = 0; trilane_model_output(model, i); i++)
            touch(trilane_model_output(model, i));
        if (!error) error = trilane_request_new(model, &request);
        if (!error) error = trilane_set_timeout(request, TRILANE_FOREVER);
        if (!error) error = run_with(client, request, 3, 3, 0);
        if (!error) error = run_with(client, request, 2000, 2000, 1);
        if (!error) error = run_with(client, request, 2, 3, 0);
        trilane_close(client);
        CHECK(count_descriptors() == descriptors);
        printf("%s: %s\n", trilane_error_name(error), error ? trilane_message() : "");
    }
}
