/*
 * Runs the accumulates in a file with MPI_Get_accumulate, from rank 0 to rank 1.
 *
 * A case is a line: TYPE OPERATION BLOCKS BLOCK TARGET_STRIDE ORIGIN_STRIDE TARGET ORIGIN
 * Its answer is a line: = PREVIOUS TARGET
 * Counts are in elements, and memory is in hexadecimal.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { ROOM = 4096 };

static MPI_Datatype type_named(const char *name) {
    const struct { const char *name; MPI_Datatype type; } types[] = {
        {"u8", MPI_UINT8_T}, {"u16", MPI_UINT16_T}, {"u32", MPI_UINT32_T}, {"u64", MPI_UINT64_T},
        {"i8", MPI_INT8_T},  {"i16", MPI_INT16_T},  {"i32", MPI_INT32_T},  {"i64", MPI_INT64_T},
        {"f32", MPI_FLOAT},  {"f64", MPI_DOUBLE},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (!strcmp(name, types[i].name)) return types[i].type;
    return MPI_DATATYPE_NULL;
}

static MPI_Op operation_named(const char *name) {
    const struct { const char *name; MPI_Op op; } ops[] = {
        {"Sum", MPI_SUM},         {"Product", MPI_PROD},  {"Min", MPI_MIN},
        {"Max", MPI_MAX},         {"And", MPI_BAND},      {"Or", MPI_BOR},
        {"Xor", MPI_BXOR},        {"NoOp", MPI_NO_OP},    {"Replace", MPI_REPLACE},
        {"LogicalAnd", MPI_LAND}, {"LogicalOr", MPI_LOR}, {"LogicalXor", MPI_LXOR},
    };
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++)
        if (!strcmp(name, ops[i].name)) return ops[i].op;
    return MPI_OP_NULL;
}

static int read_hex(FILE *file, unsigned char *bytes) {
    char text[2 * ROOM + 1];
    int len = 0;
    if (fscanf(file, "%8192s", text) == 1)
        while (sscanf(&text[2 * len], "%2hhx", &bytes[len]) == 1) len++;
    return len;
}

static void print_hex(const unsigned char *bytes, int len) {
    putchar(' ');
    for (int i = 0; i < len; i++) printf("%02x", bytes[i]);
}

static MPI_Datatype vector(int blocks, int block, int stride, MPI_Datatype element) {
    MPI_Datatype type;
    MPI_Type_vector(blocks, block, stride, element, &type);
    MPI_Type_commit(&type);
    return type;
}

static void run_cases(FILE *file, MPI_Win window) {
    _Alignas(8) unsigned char target[ROOM], origin[ROOM], previous[ROOM];
    char type[16], op[16];
    int blocks, block, far, near, width;
    while (fscanf(file, "%15s %15s %d %d %d %d", type, op, &blocks, &block, &far, &near) == 6) {
        int len = read_hex(file, target);
        read_hex(file, origin);
        MPI_Datatype element = type_named(type);
        MPI_Datatype remote = vector(blocks, block, far, element);
        MPI_Datatype local = vector(blocks, block, near, element);

        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Put(target, len, MPI_BYTE, 1, 0, len, MPI_BYTE, window);
        MPI_Win_flush(1, window);
        MPI_Get_accumulate(origin, 1, local, previous, blocks * block, element, 1, 0, 1, remote,
                           operation_named(op), window);
        MPI_Win_flush(1, window);
        MPI_Get(target, len, MPI_BYTE, 1, 0, len, MPI_BYTE, window);
        MPI_Win_unlock(1, window);

        MPI_Type_size(element, &width);
        putchar('=');
        print_hex(previous, blocks * block * width);
        print_hex(target, len);
        putchar('\n');
        MPI_Type_free(&remote);
        MPI_Type_free(&local);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    FILE *file = argc == 2 ? fopen(argv[1], "r") : NULL;
    if (!file) MPI_Abort(MPI_COMM_WORLD, 2);
    int rank;
    void *memory;
    MPI_Win window;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate(ROOM, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
    if (rank == 0) run_cases(file, window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
