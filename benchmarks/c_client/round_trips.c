/* Times a model that adds 1 to four floats. Each line of input asks for one window, as "WAY CALLS",
 * and gets a line of that window's microseconds. The arguments are an address and a file. */

#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <trilane.h>

#define MAX_CALLS 10000

static void check(trilane_error error) {
    if (!error) return;
    fprintf(stderr, "%s\n", trilane_message());
    exit(1);
}

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void on_end(trilane_request *request, trilane_error error, void *context) {
    (void)request, (void)context;
    check(error);
}

/* Like Python's `run`, it copies the input in and the output out. */
static double time_one(trilane_client *client, trilane_request *request, int submits, float first) {
    float x[4] = {first, 1, 2, 3}, y[4];
    double started = now_us();
    memcpy(trilane_input(request, 0)->data, x, sizeof x);
    check(submits ? trilane_submit(request, on_end, NULL) : trilane_run(request));
    if (submits) check(trilane_dispatch(client, TRILANE_FOREVER));
    memcpy(y, trilane_output(request, 0)->data, sizeof y);
    double taken = now_us() - started;
    if (y[0] != first + 1) abort();
    return taken;
}

int main(int argc, char **argv) {
    static double times[MAX_CALLS];
    trilane_client *client;
    trilane_model *model;
    trilane_request *request;
    char way[16];
    int calls;
    if (argc != 3) return 2;
    check(trilane_connect(&(trilane_client_options){.address = argv[1]}, &client));
    check(trilane_model_load(client, argv[2], &(trilane_model_options){.priority = TRILANE_HIGH},
                             &model));
    check(trilane_request_new(model, &request));
    while (scanf("%15s %d", way, &calls) == 2 && calls <= MAX_CALLS) {
        int submits = !strcmp(way, "submit"), polls = !strcmp(way, "polling");
        check(trilane_set_notimode(request, polls ? TRILANE_POLLING : TRILANE_INTERRUPT));
        time_one(client, request, submits, -1);
        for (int i = 0; i < calls; i++) times[i] = time_one(client, request, submits, (float)i);
        for (int i = 0; i < calls; i++) printf("%.2f ", times[i]);
        printf("\n");
        fflush(stdout);
    }
    trilane_close(client);
    return 0;
}
