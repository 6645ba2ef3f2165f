/* Shapes, spills, buffers and their limits. */

#include "cases.h"

#include <fcntl.h>
#include <sys/resource.h>

int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                              void (*)(const volatile void *));

static void check_sums(trilane_request *request, int64_t count) {
    for (size_t input = 0; input < 2; input++) {
        OK(trilane_shape_input(request, input, TRILANE_FLOAT32, SHAPE(count)));
        for (int64_t i = 0; i < count; i++) input_of(request, input)[i] = input ? 2 : (float)i;
    }
    OK(trilane_run(request));
    for (size_t output = 0; output < 2; output++) {
        const trilane_tensor *tensor = trilane_output(request, output);
        CHECK(tensor->rank == 1 && tensor->shape[0] == count && tensor->size == 4 * (size_t)count);
        for (int64_t i = 0; i < count; i++)
            CHECK(output_of(request, output)[i] == (float)(output ? i - 2 : i + 2));
    }
}

static void set_repeats(trilane_request *request, int64_t rows, int64_t columns) {
    input_of(request, 0)[0] = (float)rows;
    memcpy(trilane_input(request, 1)->data, (int64_t[]){rows, columns}, 16);
}

static void check_repeats(trilane_request *request, int64_t rows, int64_t columns) {
    set_repeats(request, rows, columns);
    OK(trilane_run(request));
    const trilane_tensor *y = trilane_output(request, 0);
    CHECK(y->rank == 2 && y->shape[0] == rows && y->shape[1] == columns);
    for (int64_t i = 0; i < rows * columns; i++) CHECK(output_of(request, 0)[i] == (float)rows);
}

CASE(follows_dynamic_shapes) {
    trilane_client *client = connected(0);
    trilane_request *request = request_of(client, "sums.onnx");
    CHECK(!trilane_input(request, 0) && !trilane_output(request, 0));
    FAILS(trilane_run(request), TRILANE_INVALID_DATA, "'a', has no shape");
    int64_t counts[] = {0, 3, 1024, 1025, 1025, 100000, 7, 100001, 0, 300000, 300000};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) check_sums(request, counts[i]);
    CHECK(!strcmp(trilane_output(request, 1)->name, "difference") && !trilane_output(request, 2));
    trilane_close(client);
}

CASE(refuses_bad_shapes) {
    trilane_client *client = connected(0);
    trilane_request *add = request_of(client, "add"), *sums = request_of(client, "sums.onnx");
    const trilane_error data = TRILANE_INVALID_DATA, argument = TRILANE_INVALID_ARGUMENT;
    FAILS(trilane_shape_input(add, 0, TRILANE_INT32, SHAPE(4)), data, "needs float32, got int32");
    FAILS(trilane_shape_input(add, 0, TRILANE_FLOAT32, SHAPE(5)), data, "needs 4 on axis 0, got 5");
    FAILS(trilane_shape_input(add, 0, TRILANE_FLOAT32, SHAPE(1, 4)), data, "1 dimensions, got 2");
    FAILS(trilane_shape_input(add, 1, TRILANE_FLOAT32, SHAPE(4)), argument, "no input 1");
    FAILS(trilane_shape_input(add, 0, TRILANE_FLOAT32, 33, (int64_t[33]){0}), argument, "rank");
    FAILS(trilane_shape_input(sums, 0, TRILANE_FLOAT32, SHAPE(-1)), data, "negative");
    FAILS(trilane_shape_input(sums, 0, TRILANE_FLOAT32, SHAPE(INT64_MAX)), data, "too many");
    FAILS(trilane_shape_input(sums, 0, TRILANE_FLOAT32, SHAPE(1L << 40)),
          TRILANE_RESOURCE_EXHAUSTED, "max_client_memory_mb");
    check_adds(add, 0);
    check_sums(sums, 2);
    OK(trilane_shape_input(sums, 1, TRILANE_FLOAT32, SHAPE(3))); /* Only the model can refuse it. */
    CHECK(trilane_run(sums) == data && !trilane_output(sums, 0));
    check_sums(sums, 3);
    trilane_close(client);
}

CASE(runs_a_bare_function) {
    trilane_client *client = connected(0);
    trilane_request *request = request_of(client, "echo");
    for (size_t i = 0; i < 12; i++) {
        int64_t count = 300 * (int64_t)i;
        OK(trilane_shape_input(request, i, (trilane_dtype)(TRILANE_BOOL + i), SHAPE(2, count)));
        memset(trilane_input(request, i)->data, (int)i, trilane_input(request, i)->size);
    }
    for (int run = 0; run < 2; run++) {
        OK(trilane_run(request));
        for (size_t i = 0; i < 12; i++) {
            const trilane_tensor *x = trilane_input(request, i), *y = trilane_output(request, i);
            CHECK(y->dtype == x->dtype && y->size == x->size && y->shape[1] == x->shape[1]);
            CHECK(!memcmp(x->data, y->data, x->size));
        }
        CHECK(!trilane_output(request, 12));
    }
    trilane_close(client);
}

CASE(shares_buffers) {
    trilane_client *client = connected(0), *other = connected(0);
    trilane_request *first = request_of(client, "add"), *second = request_of(client, "add.onnx");
    trilane_buffer *buffer;
    OK(trilane_buffer_new(client, 100, &buffer));
    float *shared = trilane_buffer_data(buffer);
    CHECK(trilane_buffer_size(buffer) == 100);
    OK(trilane_bind_output(first, 0, buffer, 4, 16));
    OK(trilane_bind_input(second, 0, buffer, 4));
    check_adds(first, 10);
    CHECK(output_of(first, 0) == shared + 1 && shared[0] == 0 && shared[1] == 11 && shared[5] == 0);
    OK(trilane_run(second));
    CHECK(output_of(second, 0)[3] == 15);

    FAILS(trilane_bind_input(second, 0, buffer, 2), TRILANE_INVALID_DATA, "multiple of 4");
    FAILS(trilane_bind_input(second, 0, buffer, 88), TRILANE_INVALID_DATA, "needs 16 bytes");
    FAILS(trilane_bind_output(first, 0, buffer, SIZE_MAX - 3, 16), TRILANE_INVALID_DATA, "within");
    FAILS(trilane_bind_output(first, 0, buffer, 4, SIZE_MAX), TRILANE_INVALID_DATA, "has 96");
    FAILS(trilane_bind_input(request_of(other, "add"), 0, buffer, 0), TRILANE_INVALID_ARGUMENT,
          "another client");
    OK(trilane_bind_output(first, 0, NULL, 0, 0));
    OK(trilane_bind_input(second, 0, NULL, 0));
    check_adds(first, 20), check_adds(second, 30);
    CHECK(shared[1] == 11);

    trilane_request *repeat = request_of(client, "repeat.onnx");
    OK(trilane_bind_output(repeat, 0, buffer, 0, 24));
    check_repeats(repeat, 2, 3);
    set_repeats(repeat, 7, 1);
    FAILS(trilane_run(repeat), TRILANE_INVALID_DATA, "its buffer has 24 bytes");
    CHECK(shared[6] == 0);

    trilane_request *sums = request_of(client, "sums.onnx");
    OK(trilane_bind_input(sums, 0, buffer, 0));
    check_sums(sums, 25);
    FAILS(trilane_shape_input(sums, 0, TRILANE_FLOAT32, SHAPE(26)), TRILANE_INVALID_DATA, "104");
    OK(trilane_bind_input(sums, 0, NULL, 0));
    input_of(sums, 0)[24] = 1;
    check_sums(sums, 26);
    trilane_close(client), trilane_close(other);
}

static volatile int allocations;
static void on_malloc(const volatile void *at, size_t size) { (void)at, allocations += size > 0; }
static void on_free(const volatile void *at) { (void)at; }

CASE(allocates_nothing_in_a_run) {
    trilane_client *client = connected(0);
    trilane_request *add = request_of(client, "add"), *repeat = request_of(client, "repeat.onnx");
    trilane_request *work = work_of(client, ENDLESS);
    OK(trilane_set_timeout(work, 1));
    CHECK(__sanitizer_install_malloc_and_free_hooks(on_malloc, on_free));
    for (int i = 0; i < 20; i++) check_adds(add, (float)i);
    check_repeats(repeat, 100, 100); /* It spills. */
    check_repeats(repeat, 100, 100); /* It has been given room. */
    const float *settled = output_of(repeat, 0);
    check_repeats(repeat, 101, 100);
    CHECK(output_of(repeat, 0) == settled && trilane_run(work) == TRILANE_TIMEOUT && !allocations);
    request_of(client, "add");
    CHECK(allocations);
    trilane_close(client);
}

/* The daemon allows 8 segments, 2 MiB and messages of 1 KiB. It would drop a client beyond those.
 */
CASE(keeps_to_the_limits) {
    trilane_client *client = connected(0);
    trilane_request *repeat = request_of(client, "repeat.onnx");
    trilane_buffer *buffers[8];
    const trilane_error exhausted = TRILANE_RESOURCE_EXHAUSTED;
    FAILS(trilane_buffer_new(client, 0, buffers), TRILANE_INVALID_ARGUMENT, "above 0");
    FAILS(trilane_buffer_new(client, 2 << 20, buffers), exhausted, "max_client_memory_mb of 2");
    FAILS(trilane_buffer_new(client, SIZE_MAX, buffers), exhausted, "max_client_memory_mb of 2");
    for (int round = 0; round < 100; round++) {
        for (int i = 0; i < 7; i++) OK(trilane_buffer_new(client, 1 << 18, &buffers[i]));
        FAILS(trilane_buffer_new(client, 1, &buffers[7]), exhausted, "max_client_buffers");
        for (int run = 0; run < 3 && !round; run++) check_repeats(repeat, 200, 200);
        for (int i = 0; i < 7; i++) trilane_buffer_free(buffers[i]);
    }
    trilane_request *echo = request_of(client, "echo");
    int64_t ones[TRILANE_MAX_RANK];
    for (int axis = 0; axis < TRILANE_MAX_RANK; axis++) ones[axis] = axis > 0;
    for (size_t i = 0; i < 32; i++) OK(trilane_shape_input(echo, i, TRILANE_INT8, 32, ones));
    FAILS(trilane_run(echo), exhausted, "max_message_kb");
    check_repeats(repeat, 200, 200);
    trilane_close(client);
}

CASE(runs_out_of_descriptors) {
    trilane_client *client = connected(0), *other;
    trilane_request *repeat = request_of(client, "repeat.onnx");
    trilane_buffer *buffer;
    trilane_model *model;
    struct rlimit before, few;
    getrlimit(RLIMIT_NOFILE, &before);
    int next = open("/dev/null", O_RDONLY);
    close(next);
    for (int spare = 0; spare < 4; spare++) {
        few = before, few.rlim_cur = (rlim_t)(next + spare);
        CHECK(!setrlimit(RLIMIT_NOFILE, &few));
        FAILS(trilane_connect(NULL, &other), TRILANE_RESOURCE_EXHAUSTED, "open files");
        if (spare) continue;
        set_repeats(repeat, 100, 100);
        FAILS(trilane_run(repeat), TRILANE_RESOURCE_EXHAUSTED, "descriptor");
        FAILS(trilane_buffer_new(client, 1, &buffer), TRILANE_RESOURCE_EXHAUSTED, "open files");
        FAILS(trilane_model_load(client, "add.onnx", NULL, &model), TRILANE_RESOURCE_EXHAUSTED, "");
    }
    setrlimit(RLIMIT_NOFILE, &before);
    check_repeats(repeat, 100, 100);
    trilane_close(client);
}
