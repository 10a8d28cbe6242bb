/* Running one case in a process of its own, where it may fault, crash or hang. */
#ifndef GPU_CHILD_H
#define GPU_CHILD_H

struct outcome {
    /* The exit status, or -1 after a signal. SIGALRM means that its time ran out. */
    int status, signal;
    /* The start of the last line that it printed. */
    char line[512];
};

/* Runs this program again with two arguments. `settings` are NAME=value strings, then NULL. */
struct outcome run_child(const char *first, const char *second, char *const *settings);

#endif
