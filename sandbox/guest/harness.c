/* Follows the cases, which define repairgym_cases. Runs the one whose number is given. It is valid C and C++. */
#undef main
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    char key[64];
    FILE *reports = fopen("/proc/self/fd/3", "w");
    int status;
    if (count != 2 || !reports) return 2;
    sprintf(key, "%.60s", getenv("REPAIRGYM_KEY"));
    fprintf(reports, "\n%s{\"start\": \"%s\"}\n", key, arguments[1]);
    fflush(reports);
    status = repairgym_cases[atoi(arguments[1])]();
    fprintf(reports, "\n%s{\"test\": \"%s\", \"status\": \"%s\"}\n", key, arguments[1], status ? "failed" : "passed");
    fprintf(reports, "%s{\"more\": true}\n", key);
    return fclose(reports);
}
