#include "child.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device.h"

enum { SECONDS_FOR_A_CASE = 30 };

struct outcome run_child(const char *first, const char *second, char *const *settings) {
    int ends[2], status;
    MUST(pipe(ends));
    fflush(stdout);
    pid_t child = fork();
    if (child < 0) finish(1, "cannot fork");
    if (child == 0) {
        dup2(ends[1], STDOUT_FILENO);
        dup2(ends[1], STDERR_FILENO);
        while (*settings) putenv(*settings++);
        alarm(SECONDS_FOR_A_CASE);
        execl("/proc/self/exe", "case", first, second, (char *)NULL);
        finish(1, "cannot run this program again");
    }
    close(ends[1]);

    struct outcome outcome = {0};
    char *line = NULL;
    size_t capacity = 0;
    FILE *output = fdopen(ends[0], "r");
    while (getline(&line, &capacity, output) >= 0) {
        line[strcspn(line, "\n")] = '\0';
        if (line[0]) snprintf(outcome.line, sizeof outcome.line, "%s", line);
    }
    free(line);
    fclose(output);
    waitpid(child, &status, 0);
    outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
    outcome.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    return outcome;
}
