/* An external delegate for LiteRT. It takes ADD and the custom operator "device-add", on floats.
 *
 * Its options: `bias` is added to each sum, so that a test can tell who computed it. With
 * `idle=true` it takes no node. With `device=PATH` it cannot be created unless that file exists.
 * LiteRT's wheel has no headers, so the structures below give the parts of its ABI that are used.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { int size, items[]; } Ints;
typedef struct { int type; float *data; Ints *dims; int64_t skipped[2]; size_t bytes; void *rest[8]; } Tensor;
typedef struct { Ints *inputs, *outputs, *intermediates, *temporaries; void *user_data; } Node;
typedef struct Context Context;
typedef struct Delegate Delegate;

typedef struct {
    void *(*init)(Context *, const char *, size_t);
    void *free;
    int (*prepare)(Context *, Node *), (*invoke)(Context *, Node *);
    void *profiling_string;
    int32_t code;
    const char *custom_name;
    int version;
    void *rest[3];
} Kernel;

struct Context {
    size_t tensor_count;
    int (*get_plan)(Context *, Ints **);
    Tensor *tensors;
    void *inner;
    int (*resize)(Context *, Tensor *, Ints *);
    void *skipped[2];
    int (*get_node)(Context *, int, Node **, Kernel **);
    int (*replace)(Context *, Kernel, const Ints *, Delegate *);
};

struct Delegate {
    void *data;
    int (*prepare)(Context *, Delegate *);
    void *skipped[3];
    int64_t flags;
    void *builder;
    float bias;
    int is_idle;
};

enum { ADD = 0, ALLOWS_DYNAMIC_TENSORS = 1 };

static Ints *copy_of(const int *items, int size) {
    Ints *copy = malloc(sizeof(Ints) + sizeof(int) * (size_t)size);
    copy->size = size;
    memcpy(copy->items, items, sizeof(int) * (size_t)size);
    return copy;
}

static Tensor *first(Context *context, Ints *list) { return &context->tensors[list->items[0]]; }

static Tensor *last(Context *context, Ints *list) { return &context->tensors[list->items[list->size - 1]]; }

static void *init(Context *context, const char *parameters, size_t length) {
    Delegate *delegate;
    (void)context, (void)length;
    memcpy(&delegate, parameters, sizeof delegate);
    return delegate;
}

static int prepare(Context *context, Node *node) {
    Tensor *a = first(context, node->inputs), *b = last(context, node->inputs);
    Ints *dims = a->bytes >= b->bytes ? a->dims : b->dims;
    return context->resize(context, first(context, node->outputs), copy_of(dims->items, dims->size));
}

static int invoke(Context *context, Node *node) {
    Tensor *a = first(context, node->inputs), *b = last(context, node->inputs);
    Tensor *sum = first(context, node->outputs);
    float bias = ((Delegate *)node->user_data)->bias;
    for (size_t i = 0; i < sum->bytes / 4; i++)
        sum->data[i] = a->data[i % (a->bytes / 4)] + b->data[i % (b->bytes / 4)] + bias;
    return 0;
}

static int take_nodes(Context *context, Delegate *delegate) {
    Kernel own = {.init = init, .prepare = prepare, .invoke = invoke, .custom_name = "adder"};
    Ints *plan;
    int status = context->get_plan(context, &plan);
    plan = copy_of(plan->items, plan->size);
    for (int i = 0; i < plan->size && !status && !delegate->is_idle; i++) {
        Node *node;
        Kernel *kernel;
        context->get_node(context, plan->items[i], &node, &kernel);
        if (kernel->custom_name ? !strcmp(kernel->custom_name, "device-add") : kernel->code == ADD) {
            Ints *one = copy_of(&plan->items[i], 1);
            status = context->replace(context, own, one, delegate);
            free(one);
        }
    }
    free(plan);
    return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, int count, void (*report)(const char *)) {
    Delegate made = {.prepare = take_nodes, .flags = ALLOWS_DYNAMIC_TENSORS};
    for (int i = 0; i < count; i++) {
        if (!strcmp(keys[i], "bias")) made.bias = strtof(values[i], NULL);
        if (!strcmp(keys[i], "idle")) made.is_idle = !strcmp(values[i], "true");
        if (!strcmp(keys[i], "device") && access(values[i], F_OK)) {
            report("the device is unplugged");
            return NULL;
        }
    }
    return memcpy(malloc(sizeof made), &made, sizeof made);
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
