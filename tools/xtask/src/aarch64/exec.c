/* Preloaded into each emulated program, so that the aarch64 programs which it starts are emulated
 * too. QEMU hands exec to the host's kernel, which cannot run them. Rust calls only these two. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __typeof__(execvp) *next_execvp;
static __typeof__(posix_spawnp) *next_posix_spawnp;
static char *runner;

/* Not later: a forked child may take no lock, and its environment may have been cleared. */
__attribute__((constructor)) static void prepare(void)
{
    next_execvp = dlsym(RTLD_NEXT, "execvp");
    next_posix_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
    runner = getenv("AARCH64_RUNNER");
    /* The host's programs could not load this. */
    unsetenv("LD_PRELOAD");
}

static int is_aarch64(const char *path)
{
    Elf64_Ehdr header = {0};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t len = read(fd, &header, sizeof header);
    close(fd);
    return len == sizeof header && !memcmp(header.e_ident, ELFMAG, SELFMAG) &&
           header.e_machine == EM_AARCH64;
}

static size_t count(char *const words[])
{
    size_t n = 0;
    while (words[n])
        n++;
    return n;
}

/* Fills `to`, which has room for two more than `words`, and returns the program to start. */
static const char *through_runner(char *to[], const char *program, char *const words[])
{
    size_t n = count(words);
    if (!is_aarch64(program)) {
        memcpy(to, words, (n + 1) * sizeof *to);
        return program;
    }
    memcpy(to + 1, words, (n + 1) * sizeof *to);
    to[0] = runner;
    to[1] = (char *)program;
    return runner;
}

int execvp(const char *program, char *const words[])
{
    char *changed[count(words) + 2];
    program = through_runner(changed, program, words);
    return next_execvp(program, changed);
}

int posix_spawnp(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const words[], char *const variables[])
{
    char *changed[count(words) + 2];
    program = through_runner(changed, program, words);
    return next_posix_spawnp(child, program, actions, attributes, changed, variables);
}
