/* A plug-in execution provider for onnxruntime. It takes each Add, on floats, and adds 0.5 to the
 * sum, so that a test can tell who computed it. With the option `unplugged` it fails to start.
 *
 * onnxruntime's wheel has no headers. Its ABI is stable, so functions are called by their index in
 * its tables, and the structures below have the members that version 23 requires.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef void (*Function)(void);
typedef struct { uint32_t version; Function members[40]; } Object;
typedef struct { const Function *(*get_api)(uint32_t); } ApiBase;

enum { VERSION = 23, FAIL = 1, MOST_NODES = 4096, MOST_AXES = 8 };
enum {
    CREATE_STATUS = 0, TENSOR_DATA = 51, RANK = 61, DIMENSIONS = 62, ELEMENT_COUNT = 64, SHAPE = 65,
    INPUT_COUNT = 88, INPUT = 90, OUTPUT = 91, RELEASE_SHAPE = 99, HAS_ENTRY = 237, EP_API = 317,
    NODE_COUNT = 344, NODES = 345, OPERATOR = 350,
};
enum { CREATE_DEVICE = 0, FUSE_NODES = 2 }; /* In the table that EP_API gives. */

static const Function *api, *ep_api;

/* Every argument is a pointer or a size, so one type of function serves for all. */
#define CALL(function, a, b, c, d, e) \
    ((void *(*)(size_t, size_t, size_t, size_t, size_t))(function))( \
        (size_t)(a), (size_t)(b), (size_t)(c), (size_t)(d), (size_t)(e))
#define API(index, a, b, c) CALL(api[index], a, b, c, 0, 0)

typedef struct { float *data; size_t count, rank; int64_t dims[MOST_AXES]; } Tensor;

static Tensor input(void *context, size_t index) {
    Tensor tensor;
    void *value, *shape;
    API(INPUT, context, index, &value);
    API(TENSOR_DATA, value, &tensor.data, 0);
    API(SHAPE, value, &shape, 0);
    API(ELEMENT_COUNT, shape, &tensor.count, 0);
    API(RANK, shape, &tensor.rank, 0);
    API(DIMENSIONS, shape, tensor.dims, MOST_AXES);
    API(RELEASE_SHAPE, shape, 0, 0);
    return tensor;
}

static void *compute(void *self, void *state, void *context) {
    size_t inputs;
    void *value;
    float *sum;
    (void)self, (void)state;
    API(INPUT_COUNT, context, &inputs, 0);
    Tensor a = input(context, 0), b = input(context, inputs - 1);
    Tensor *larger = a.count >= b.count ? &a : &b;
    CALL(api[OUTPUT], context, 0, larger->dims, larger->rank, &value);
    API(TENSOR_DATA, value, &sum, 0);
    for (size_t i = 0; i < larger->count; i++)
        sum[i] = a.data[i % a.count] + b.data[i % b.count] + 0.5f;
    return NULL;
}

static void *nothing(void) { return NULL; }

static const char *name(void) { return "AdderExecutionProvider"; }

static const char *release(void) { return "1.0.0"; }

static Object kernel = {VERSION, {(Function)nothing, (Function)compute, (Function)nothing}};

static void *take_nodes(void *self, void *graph, void *taken) {
    static void *nodes[MOST_NODES];
    size_t count;
    (void)self;
    API(NODE_COUNT, graph, &count, 0);
    void *status = API(NODES, graph, nodes, MOST_NODES);
    for (size_t i = 0; i < count && !status; i++) {
        const char *operator;
        API(OPERATOR, nodes[i], &operator, 0);
        if (!strcmp(operator, "Add")) status = CALL(ep_api[FUSE_NODES], taken, &nodes[i], 1, 0, 0);
    }
    return status;
}

static void *compile(void *self, void *graphs, void *nodes, size_t count, Object **kernels) {
    (void)self, (void)graphs, (void)nodes;
    for (size_t i = 0; i < count; i++) kernels[i] = &kernel;
    return NULL;
}

static Object provider = {
    VERSION, {(Function)name, (Function)take_nodes, (Function)compile, (Function)nothing}};

static void *list_devices(void *self, void **hardware, size_t count, void **devices, size_t room,
                          size_t *listed) {
    *listed = count && room;
    return *listed ? CALL(ep_api[CREATE_DEVICE], self, hardware[0], 0, 0, devices) : NULL;
}

static void *start(void *self, void *hardware, void *metadata, size_t count, void *options,
                   void *logger, Object **made) {
    int is_unplugged;
    (void)self, (void)hardware, (void)metadata, (void)count, (void)logger;
    API(HAS_ENTRY, options, "ep.adderexecutionprovider.unplugged", &is_unplugged);
    if (is_unplugged) return API(CREATE_STATUS, FAIL, "the device is unplugged", 0);
    *made = &provider;
    return NULL;
}

static Object factory = {VERSION, {
    (Function)name, (Function)name, (Function)list_devices, (Function)start, (Function)nothing,
    (Function)nothing, (Function)release, (Function)nothing, (Function)nothing, (Function)nothing,
    (Function)nothing, (Function)nothing, (Function)nothing}};

void *CreateEpFactories(const char *registered, const ApiBase *base, void *logger,
                        Object **factories, size_t room, size_t *count) {
    (void)registered, (void)logger, (void)room;
    api = base->get_api(VERSION);
    ep_api = API(EP_API, 0, 0, 0);
    factories[0] = &factory;
    *count = 1;
    return NULL;
}

void *ReleaseEpFactory(void) { return NULL; }
