/* Follows the cases, which define repairgym_cases. Runs the one whose number is given. It is valid C and C++.
   Each case has a key of its own, which is written only once the case has returned. */
#undef main
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    static const unsigned keys[][2] = {REPAIRGYM_KEYS};
    int number = atoi(arguments[count - 1]), status = repairgym_cases[number]();
    FILE *reports = fopen("/proc/self/fd/3", "w");
    if (!reports) return 2;
    fprintf(reports, "\n%08x%08x{\"test\": \"%d\", \"status\": \"%s\"}\n", keys[number][0], keys[number][1], number,
            status ? "failed" : "passed");
    return fclose(reports);
}
