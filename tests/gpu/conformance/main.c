/* Asks the installed driver and the stand-in the same questions, and compares their answers. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "child.h"
#include "conformance.h"

static const struct group {
    const char *name;
    const struct question *questions;
    /* Another group that is compared whenever this one is, or NULL. */
    const char *companion;
} groups[] = {
    {"memory", memory_questions, "sleep"},
    {"streams", stream_questions, NULL},
    {"captures", capture_questions, NULL},
    {"process", process_questions, "sharing"},
    {"sharing", sharing_questions, NULL},
    {"sleep", sleep_questions, NULL},
};

struct reply {
    enum { ANSWERED, NOT_ASKED, BROKE } state;
    char text[600];
};

static struct reply ask(const struct group *group, int index, char *const *settings) {
    char number[16];
    snprintf(number, sizeof number, "%d", index);
    struct outcome outcome = run_child(group->name, number, settings);
    struct reply reply = {ANSWERED, ""};
    const char *text = outcome.line;
    if (outcome.signal == SIGABRT && strstr(text, "cudasim: ")) {
        text = strstr(text, "bad access") ? "faults" : "stopped";
    } else if (outcome.signal) {
        text = outcome.signal == SIGALRM ? "hangs" : "crashes";
    } else if (outcome.status) {
        reply.state = outcome.status == SKIPPED ? NOT_ASKED : BROKE;
    }
    snprintf(reply.text, sizeof reply.text, "%s", text);
    return reply;
}

static size_t length_without_remark(const char *text) {
    const char *remark = strstr(text, " (");
    return remark ? (size_t)(remark - text) : strlen(text);
}

static bool agree(const char *one, const char *other) {
    size_t length = length_without_remark(one);
    return length == length_without_remark(other) && strncmp(one, other, length) == 0;
}

static int compare(const struct group *group, const char *bundle) {
    char *library_path;
    if (asprintf(&library_path, "LD_LIBRARY_PATH=%s/lib/vmmpool", bundle) < 0) return 1;
    /* Not strict, so that a broken rule comes back as an error, as a driver's does. */
    char *const stand_in[] = {library_path, "CUDASIM_STRICT=0", "CUDASIM_BYTES=1", "CUDASIM_DEVICES=2", NULL};
    char *const *installed = is_stand_in() ? stand_in + 1 : stand_in + 4;

    int failures = 0;
    printf("%-9s %-76s %-26s %s\n", "", "question", is_stand_in() ? "stand-in, as the driver" : "driver", "stand-in");
    for (int index = 0; group->questions[index].text; index++) {
        const struct question *question = &group->questions[index];
        struct reply real = ask(group, index, installed), model = ask(group, index, stand_in);
        const char *verdict = "same", *failure = NULL;
        if (model.state != ANSWERED || !agree(model.text, question->expected)) failure = "STAND-IN";
        else if (real.state == BROKE) failure = "BROKE";
        else if (real.state == NOT_ASKED) verdict = "not asked";
        else if (!agree(real.text, model.text) && question->standing == RULE) failure = "DIFFERS";
        else if (!agree(real.text, model.text)) verdict = "open";
        failures += failure != NULL;
        printf("%-9s %-76s %-26s %s\n", failure ? failure : verdict, question->text, real.text, model.text);
    }
    free(library_path);
    for (const struct group *other = groups; group->companion && other < groups + COUNT(groups); other++) {
        if (strcmp(other->name, group->companion) == 0) failures += compare(other, bundle);
    }
    return failures != 0;
}

static int describe(void) {
    int version, devices;
    MUST(cuDriverGetVersion(&version));
    MUST(cuDeviceGetCount(&devices));
    printf("driver: %s, CUDA %d.%d\n", is_stand_in() ? "stand-in" : "gpu", version / 1000, version % 1000 / 10);
    for (int device = 0; device < devices; device++) {
        char name[256];
        size_t bytes;
        MUST(cuDeviceGetName(name, sizeof name, device));
        MUST(cuDeviceTotalMem(&bytes, device));
        printf("device %d: %s, %zu MiB\n", device, name, bytes / MIB);
    }
    return 0;
}

/* For scripts whose programs ask for a little managed memory without looking first. */
static int managed_fits(void) {
    use_device(0);
    need_managed(MIB);
    return 0;
}

int main(int count, char **arguments) {
    const char *bundle = getenv("BUNDLE"), *wanted = count > 1 ? arguments[1] : "";
    prepare_for_exit();
    /* In the parent too: an open driver keeps the card awake, so that each case starts quickly. */
    MUST(cuInit(0));
    if (strcmp(wanted, "describe") == 0) return describe();
    if (strcmp(wanted, "managed-fits") == 0) return managed_fits();
    if (strcmp(wanted, "costs") == 0) return measure_costs();
    if (strcmp(wanted, "bandwidth") == 0) return measure_bandwidth();
    if (strcmp(wanted, "peer") == 0 && count == 3) play_peer(atoi(arguments[2]));
    for (const struct group *group = groups; group < groups + COUNT(groups); group++) {
        if (strcmp(wanted, group->name) != 0) continue;
        if (count == 2 && bundle) return compare(group, bundle);
        for (int index = 0; count == 3 && group->questions[index].text; index++) {
            if (index != atoi(arguments[2])) continue;
            use_device(0);
            group->questions[index].ask(group->questions[index].variant);
        }
    }
    finish(2, "usage: BUNDLE=folder conformance describe|managed-fits|costs|bandwidth|memory|streams|captures|process|sharing|sleep [question's index]");
}
