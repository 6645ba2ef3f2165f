#include "cases.h"

#include <dirent.h>

char **arguments;

static struct {
    const char *name;
    void (*run)(void);
} cases[100];
static size_t case_count;

void offer(const char *name, void (*run)(void)) {
    cases[case_count].name = name, cases[case_count++].run = run;
}

void check(int holds, const char *text, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\nThe last message: %s\n", file, line, text, trilane_message());
    _exit(1);
}

void pause_at(const char *line) {
    puts(line);
    CHECK(getchar() == '\n');
}

static int count_mappings(void) {
    char line[4096];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (fgets(line, sizeof line, maps)) count += strstr(line, "/memfd:") != NULL;
    fclose(maps);
    return count;
}

int count_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

trilane_client *connected(double patience_ms) {
    trilane_client *client;
    OK(trilane_connect(&(trilane_client_options){.patience_ms = patience_ms}, &client));
    return client;
}

trilane_request *request_of(trilane_client *client, const char *name) {
    trilane_model *model;
    trilane_request *request;
    OK((strchr(name, '.') ? trilane_model_load : trilane_model_open)(client, name, NULL, &model));
    OK(trilane_request_new(model, &request));
    trilane_model_free(model);
    OK(trilane_set_timeout(request, TRILANE_FOREVER));
    return request;
}

void set_work(trilane_request *request, int64_t size) {
    OK(trilane_shape_input(request, 0, TRILANE_FLOAT32, SHAPE(size)));
    for (int64_t i = 0; i < size; i++) input_of(request, 0)[i] = 2 / (float)size;
    memcpy(trilane_input(request, 1)->data, (int64_t[]){size, size}, 16);
}

trilane_request *work_of(trilane_client *client, int64_t size) {
    trilane_request *request = request_of(client, "work.onnx");
    set_work(request, size);
    return request;
}

float *input_of(trilane_request *request, size_t index) {
    return trilane_input(request, index)->data;
}

const float *output_of(trilane_request *request, size_t index) {
    return trilane_output(request, index)->data;
}

void check_adds(trilane_request *request, float first) {
    for (int i = 0; i < 4; i++) input_of(request, 0)[i] = first + (float)i;
    OK(trilane_run(request));
    for (int i = 0; i < 4; i++) CHECK(output_of(request, 0)[i] == first + (float)i + 1);
}

void note_ending(trilane_request *request, trilane_error error, void *context) {
    Ending *ending = context;
    CHECK(!trilane_output(request, 0) == !!error);
    ending->calls++, ending->error = error;
    strcpy(ending->message, error ? trilane_message() : "");
}

trilane_error poll_for(trilane_client *client, const Ending *ending) {
    trilane_error error = TRILANE_OK;
    while (!ending->calls)
        if (poll(&(struct pollfd){trilane_fd(client), POLLIN, 0}, 1, -1) > 0)
            error = trilane_dispatch(client, 0);
    return error;
}

int main(int argc, char **argv) {
    size_t i = 0;
    while (i < case_count && argc > 1 && strcmp(cases[i].name, argv[1])) i++;
    CHECK(i < case_count);
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGPIPE, SIG_DFL);
    arguments = argv + 2;
    int descriptors = count_descriptors();
    cases[i].run();
    CHECK(count_descriptors() == descriptors && count_mappings() == 0);
    return 0;
}
