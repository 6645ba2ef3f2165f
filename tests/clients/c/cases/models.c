/* Connecting, and models. */

#include "cases.h"

static void report(trilane_error error) {
    printf("%s: %s\n", trilane_error_name(error), error ? trilane_message() : "");
}

CASE(connects) {
    trilane_client *client;
    trilane_client_options options = {.address = arguments[0], .name = getenv("NAME")};
    options.wait_ms = getenv("WAITS") ? TRILANE_FOREVER : 0;
    if (options.wait_ms) puts("waiting");
    report(trilane_connect(&options, &client));
    getchar();
    trilane_close(client);
}

static void describe(const char *side, const trilane_tensor *tensor) {
    printf("%s %s %s rank %d [", side, tensor->name, trilane_dtype_name(tensor->dtype),
           tensor->rank);
    for (int axis = 0; axis < tensor->rank; axis++) printf(" %ld", tensor->shape[axis]);
    printf(" ] %zu bytes '%s' %g %ld\n", tensor->size, tensor->layout, tensor->scale,
           tensor->zero_point);
    CHECK(!tensor->data);
}

CASE(describes) {
    trilane_client *client = connected(0);
    trilane_model *model;
    trilane_model_options options = {.device = getenv("DEVICE"), .signature = getenv("SIGNATURE")};
    trilane_error error = trilane_model_load(client, arguments[0], &options, &model);
    report(error);
    CHECK(!model == !!error);
    if (model) puts(trilane_model_device(model));
    size_t inputs = trilane_model_input_count(model), outputs = trilane_model_output_count(model);
    for (size_t i = 0; i < inputs; i++) describe("in", trilane_model_input(model, i));
    for (size_t i = 0; i < outputs; i++) describe("out", trilane_model_output(model, i));
    CHECK(!trilane_model_input(model, inputs) && !trilane_model_output(model, outputs));
    check_adds(request_of(client, "add"), 0);
    trilane_close(client);
}

/* Runs a model of fixed shapes on the bytes of the file "in", and writes those of "out". */
CASE(transforms) {
    trilane_client *client = connected(0);
    trilane_request *request = request_of(client, arguments[0]);
    FILE *in = fopen(arguments[1], "r"), *out = fopen(arguments[2], "w");
    const trilane_tensor *tensor;
    for (size_t i = 0; (tensor = trilane_input(request, i)); i++)
        CHECK(fread(tensor->data, 1, tensor->size, in) == tensor->size);
    OK(trilane_run(request));
    for (size_t i = 0; (tensor = trilane_output(request, i)); i++)
        fwrite(tensor->data, 1, tensor->size, out);
    fclose(in), fclose(out);
    trilane_close(client);
}

/* Queues three rows of a model with this max_batch, and prints what becomes of each. */
CASE(joins_requests) {
    trilane_client *client = connected(0);
    trilane_model *model;
    trilane_request *requests[3];
    Ending endings[3] = {{0}};
    trilane_model_options options = {.max_batch = (unsigned)atoi(arguments[1])};
    trilane_error error = (strchr(arguments[0], '.') ? trilane_model_load : trilane_model_open)(
        client, arguments[0], &options, &model);
    report(error);
    if (!error) CHECK(getchar() == '\n');
    for (int i = 0; i < 3 && !error; i++) {
        OK(trilane_request_new(model, &requests[i]));
        OK(trilane_set_timeout(requests[i], TRILANE_FOREVER));
        OK(trilane_shape_input(requests[i], 0, TRILANE_FLOAT32, SHAPE(1)));
        input_of(requests[i], 0)[0] = (float)i;
        OK(trilane_submit(requests[i], note_ending, &endings[i]));
    }
    for (int i = 0; i < 3 && !error; i++) {
        OK(poll_for(client, &endings[i]));
        OK(endings[i].error);
        CHECK(output_of(requests[i], 0)[0] == (float)i + 1);
        printf("%u ", trilane_request_timings(requests[i])->batch_size);
    }
    trilane_close(client);
}

CASE(loads_bytes) {
    char bytes[4096];
    FILE *file = fopen("add.onnx", "r");
    size_t size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    trilane_client *client = connected(0);
    trilane_model *model;
    trilane_request *request;
    CHECK(trilane_model_load_bytes(client, bytes, 0, NULL, &model) == TRILANE_INVALID_MODEL);
    FAILS(trilane_model_load_bytes(client, bytes, SIZE_MAX, NULL, &model),
          TRILANE_RESOURCE_EXHAUSTED, "max_model_mb");
    OK(trilane_model_load_bytes(client, bytes, size, NULL, &model));
    OK(trilane_request_new(model, &request));
    OK(trilane_set_timeout(request, 1e300));
    check_adds(request, 3);
    trilane_close(client);
}

CASE(refuses_bad_models) {
    trilane_client *client = connected(0);
    trilane_model *model;
    char name[130] = {0};
    FAILS(trilane_model_open(client, "absent", NULL, &model), TRILANE_INVALID_ARGUMENT, "'add'");
    FAILS(trilane_model_open(client, "words", NULL, &model), TRILANE_NOT_SUPPORTED, "text");
    /* The daemon would drop a client that sent it any of these. */
    const char *broken[] = {"\xff", "a\xc3", "\xc0\x80", "\xe0\x9f\x80", "\xed\xa0\x80",
                            "\xf4\x90\x80\x80", "\xf0\x9f\x98x", memset(name, 'a', 129)};
    for (size_t i = 0; i < sizeof broken / sizeof *broken; i++)
        FAILS(trilane_model_open(client, broken[i], NULL, &model), TRILANE_INVALID_ARGUMENT,
              "UTF-8");
    FAILS(trilane_model_open(client, "\xc3\xa9\xed\x9f\xbf\xf4\x8f\xbf\xbf", NULL, &model),
          TRILANE_INVALID_ARGUMENT, "installed");
    FAILS(trilane_model_open(client, "add", &(trilane_model_options){.device = "core"}, &model),
          TRILANE_INVALID_ARGUMENT, "operator");
    FAILS(trilane_model_open(client, "add", &(trilane_model_options){.priority = 2}, &model),
          TRILANE_INVALID_ARGUMENT, "priority");
    CHECK(!model);
    check_adds(request_of(client, "add"), 0);
    trilane_close(client);
}

CASE(gives_up_on_a_load) {
    trilane_client *client = connected(0);
    trilane_model *model;
    trilane_model_options hasty = {.load_timeout_ms = 1};
    pause_at("connected");
    FAILS(trilane_model_open(client, "add", &hasty, &model), TRILANE_TIMEOUT, "load_timeout_ms");
    FAILS(trilane_model_open(client, "absent", &hasty, &model), TRILANE_TIMEOUT, "absent");
    pause_at("gave up");
    check_adds(request_of(client, "add"), 0);
    trilane_close(client);
}

CASE(frees_in_any_order) {
    trilane_client *client = connected(0);
    trilane_model *model;
    trilane_request *request;
    trilane_buffer *buffer;
    trilane_model_options options = {.priority = TRILANE_HIGH, .max_cores = 1};
    OK(trilane_model_load(client, "add.onnx", &options, &model));
    OK(trilane_request_new(model, &request));
    OK(trilane_set_timeout(request, TRILANE_FOREVER));
    OK(trilane_buffer_new(client, 16, &buffer));
    OK(trilane_bind_input(request, 0, buffer, 0));
    trilane_buffer_free(buffer);
    trilane_model_free(model);
    check_adds(request, 1);
    pause_at("holding");
    trilane_request_free(request);
    pause_at("freed");
    trilane_close(client);
}

CASE(takes_null) {
    trilane_model *model;
    trilane_request *request;
    trilane_buffer *buffer;
    trilane_client *client = connected(0);
    trilane_error errors[] = {trilane_connect(NULL, NULL),
                              trilane_model_open(NULL, "add", NULL, &model),
                              trilane_model_open(client, NULL, NULL, &model),
                              trilane_model_open(client, "add", NULL, NULL),
                              trilane_model_load(client, NULL, NULL, &model),
                              trilane_model_load_bytes(client, NULL, 1, NULL, &model),
                              trilane_request_new(NULL, &request),
                              trilane_buffer_new(NULL, 1, &buffer),
                              trilane_buffer_new(client, 1, NULL),
                              trilane_run(NULL),
                              trilane_submit(NULL, note_ending, NULL),
                              trilane_submit(request_of(client, "add"), NULL, NULL),
                              trilane_dispatch(NULL, 0),
                              trilane_set_priority(NULL, TRILANE_LOW),
                              trilane_set_timeout(NULL, 1),
                              trilane_set_notimode(NULL, TRILANE_POLLING),
                              trilane_shape_input(NULL, 0, TRILANE_BOOL, 0, NULL),
                              trilane_bind_input(NULL, 0, NULL, 0),
                              trilane_bind_output(NULL, 0, NULL, 0, 0)};
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        FAILS(errors[i], TRILANE_INVALID_ARGUMENT, "is NULL");
    CHECK(!model && !request && !buffer && trilane_fd(NULL) == -1);
    CHECK(!trilane_input(NULL, 0) && !trilane_output(NULL, 0) && !trilane_request_timings(NULL));
    CHECK(!trilane_buffer_data(NULL) && !trilane_buffer_size(NULL) && !trilane_model_device(NULL));
    trilane_cancel(NULL), trilane_request_free(NULL), trilane_model_free(NULL);
    trilane_buffer_free(NULL), trilane_close(NULL), trilane_close(client);
}
