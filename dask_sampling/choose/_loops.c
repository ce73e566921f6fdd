/* The loops over every label: coding and counting, the sieve, and the sieve for shared chunks.
 *
 * The NumPy code in census.py, draw.py and sharing.py is the reference, and priority.py has the
 * formula. Each loop runs without the GIL, so the labels may change under it. A label therefore
 * becomes an index only through `load`, which copies it as a code that is sure to be in range.
 */

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Some functions also have a version for AVX2, which runs only on a processor that has it. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#include <immintrin.h>
#define FOR_AVX2 __attribute__((target("avx2")))
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED
#endif

#define G UINT64_C(0x9E3779B97F4A7C15)
#define FIRST_FACTOR UINT64_C(0xBF58476D1CE4E5B9)
#define SECOND_FACTOR UINT64_C(0x94D049BB133111EB)
/* This many codes stay in the processor's first cache. */
#define SLAB 2048
#define MOST_VALUES (1 << 30)
/* Times here only choose candidates, so they allow for NumPy's logarithm rounding otherwise. */
#define SLACK (1 + 1e-9)

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static inline uint64_t mix(uint64_t word)
{
    word = (word ^ (word >> 30)) * FIRST_FACTOR;
    word = (word ^ (word >> 27)) * SECOND_FACTOR;
    return word ^ (word >> 31);
}

static inline uint64_t priority_of(uint64_t key, uint64_t row) { return mix(key + (row + 1) * G); }

/* ---- Reading the labels ---- */

/* Integers of any width. The code of one is its distance from `low`, or `n_values` if missing. */
typedef struct {
    Py_buffer integers;
    Py_buffer where; /* A byte for each label, or no buffer if all rows are eligible. */
    unsigned long long low;
    Py_ssize_t width;
    Py_ssize_t n_values;
    size_t length;
} Labels;

#define LABELS_FORMAT "(y*nKnz*)"
#define LABELS_FIELDS(l) &(l).integers, &(l).width, &(l).low, &(l).n_values, &(l).where

static int check_labels(Labels *labels)
{
    Py_ssize_t width = labels->width;
    if (width != 1 && width != 2 && width != 4 && width != 8)
        return 0;
    labels->length = (size_t)(labels->integers.len / width);
    return labels->n_values >= 0 && labels->n_values <= MOST_VALUES &&
           (!labels->where.buf || (size_t)labels->where.len == labels->length);
}

static void release_labels(Labels *labels)
{
    PyBuffer_Release(&labels->integers);
    PyBuffer_Release(&labels->where);
}

/* Unsigned subtraction wraps round, so it serves signed labels too. */
#define LOAD(type)                                                 \
    for (size_t i = 0; i < count; i++) {                           \
        type value;                                                \
        memcpy(&value, bytes + i * sizeof value, sizeof value);    \
        value = (type)(value - (type)low);                         \
        codes[i] = value < missing ? (uint32_t)value : missing;    \
    }

VECTORISED static void load(const Labels *labels, size_t start, size_t count, uint32_t *codes)
{
    const char *bytes = (const char *)labels->integers.buf + start * labels->width;
    const uint64_t low = labels->low;
    const uint32_t missing = (uint32_t)labels->n_values;
    switch (labels->width) {
    case 1: LOAD(uint8_t) break;
    case 2: LOAD(uint16_t) break;
    case 4: LOAD(uint32_t) break;
    default: LOAD(uint64_t)
    }
}

/* As `load`, but the code of a row that is not eligible lies `n_values + 1` further on. */
VECTORISED static void load_masked(const Labels *labels, size_t start, size_t count, uint32_t *codes)
{
    load(labels, start, count, codes);
    if (!labels->where.buf)
        return;
    const uint8_t *where = (const uint8_t *)labels->where.buf + start;
    const uint32_t shift = (uint32_t)labels->n_values + 1;
    for (size_t i = 0; i < count; i++)
        codes[i] += where[i] ? 0 : shift;
}

/* Tell whether a buffer is an aligned array of `count` items of eight bytes. */
static int holds(const Py_buffer *buffer, size_t count)
{
    return (size_t)buffer->len == count * 8 && (!count || (uintptr_t)buffer->buf % 8 == 0);
}

/* ---- Results ---- */

typedef struct {
    uint64_t *words;
    size_t length, capacity;
    int failed;
} Words;

/* Return room for `count` more words, or NULL if there is no memory. */
static uint64_t *extend(Words *list, size_t count)
{
    if (list->length + count > list->capacity) {
        size_t capacity = 2 * (list->length + count) + 1024;
        uint64_t *words = realloc(list->words, capacity * sizeof *words);
        if (!words) {
            list->failed = 1;
            return NULL;
        }
        list->words = words;
        list->capacity = capacity;
    }
    list->length += count;
    return list->words + list->length - count;
}

static PyObject *as_bytes(Words *list)
{
    PyObject *bytes = list->failed ? PyErr_NoMemory()
                                   : PyBytes_FromStringAndSize((char *)list->words, list->length * 8);
    free(list->words);
    return bytes;
}

static PyObject *refuse(void)
{
    PyErr_SetString(PyExc_ValueError, "the buffers do not fit the labels");
    return NULL;
}

/* ---- Coding and counting ---- */

#define BOUNDS(type)                                               \
    {                                                              \
        type least = (type)-1, most = 0, value;                    \
        for (size_t i = 0; i < labels->length; i++) {              \
            memcpy(&value, bytes + i * sizeof value, sizeof value); \
            value = (type)(value - (type)labels->low);             \
            least = value < least ? value : least;                 \
            most = value > most ? value : most;                    \
        }                                                          \
        found[0] = least, found[1] = most;                         \
    }

VECTORISED static void find_bounds(const Labels *labels, unsigned long long *found)
{
    const char *bytes = labels->integers.buf;
    switch (labels->width) {
    case 1: BOUNDS(uint8_t) break;
    case 2: BOUNDS(uint16_t) break;
    case 4: BOUNDS(uint32_t) break;
    default: BOUNDS(uint64_t)
    }
}

static PyObject *bounds(PyObject *module, PyObject *args)
{
    Labels labels;
    unsigned long long found[2];
    if (!PyArg_ParseTuple(args, LABELS_FORMAT, LABELS_FIELDS(labels)))
        return NULL;
    int fits = check_labels(&labels);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        find_bounds(&labels, found);
        Py_END_ALLOW_THREADS
    }
    release_labels(&labels);
    return fits ? Py_BuildValue("KK", found[0], found[1]) : refuse();
}

static void count_labels(const Labels *labels, Words *found)
{
    const size_t size = 2 * ((size_t)labels->n_values + 1);
    /* Neighbours count in different tables, so that a run of one label is no chain of waits. */
    const size_t step = size <= 2 * SLAB ? size : 0;
    uint64_t *counts = extend(found, size + 3 * step);
    if (!counts)
        return;
    memset(counts, 0, found->length * sizeof *counts);
    uint32_t codes[SLAB];
    for (size_t start = 0; start < labels->length; start += SLAB) {
        size_t count = smaller(SLAB, labels->length - start), i = 0;
        load_masked(labels, start, count, codes);
        for (; i + 4 <= count; i += 4)
            for (size_t table = 0; table < 4; table++)
                counts[table * step + codes[i + table]]++;
        for (; i < count; i++)
            counts[codes[i]]++;
    }
    for (size_t code = 0; code < step; code++)
        counts[code] += counts[step + code] + counts[2 * step + code] + counts[3 * step + code];
    found->length = size;
}

static PyObject *count(PyObject *module, PyObject *args)
{
    Labels labels;
    Words found = {0};
    if (!PyArg_ParseTuple(args, LABELS_FORMAT, LABELS_FIELDS(labels)))
        return NULL;
    int fits = check_labels(&labels);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        count_labels(&labels, &found);
        Py_END_ALLOW_THREADS
    }
    release_labels(&labels);
    return fits ? as_bytes(&found) : refuse();
}

/* ---- The sieve ---- */

/* Place `i` of a slab has the priority mix(word + i * G). */
typedef struct {
    uint32_t codes[SLAB];
    size_t count;
    uint64_t word;
} Slab;

#ifdef FOR_AVX2
FOR_AVX2 static inline __m256i shift_and_multiply(__m256i words, int shift, uint64_t factor)
{
    words = _mm256_xor_si256(words, _mm256_srli_epi64(words, shift));
    /* AVX2 multiplies only halves of words: the two low ones, and each low one by a high one. */
    __m256i low = _mm256_mul_epu32(words, _mm256_set1_epi64x(factor));
    __m256i cross = _mm256_mullo_epi32(words, _mm256_set1_epi64x(factor << 32 | factor >> 32));
    cross = _mm256_add_epi32(cross, _mm256_srli_epi64(cross, 32));
    return _mm256_add_epi64(low, _mm256_slli_epi64(cross, 32));
}

/* Leave out the last step of `mix`, which does not change the highest 31 bits. */
FOR_AVX2 static inline __m256i mix_high_bits(__m256i words)
{
    return shift_and_multiply(shift_and_multiply(words, 30, FIRST_FACTOR), 27, SECOND_FACTOR);
}

static inline int high_half(const uint64_t *word)
{
    int half;
    memcpy(&half, (const char *)word + sizeof half, sizeof half);
    return half;
}

/* Pass over eight places at a time, while the highest bits show that none is within its limit. */
FOR_AVX2 static size_t skip_by_eights(const Slab *slab, size_t place, const uint64_t *limits)
{
    const uint64_t word = slab->word + place * G;
    __m256i even = _mm256_set_epi64x(word + 6 * G, word + 4 * G, word + 2 * G, word);
    for (; place + 8 <= slab->count; place += 8) {
        __m256i odd = _mm256_add_epi64(even, _mm256_set1_epi64x(G));
        __m256i high = _mm256_blend_epi32(_mm256_srli_epi64(mix_high_bits(even), 32),
                                          mix_high_bits(odd), 0xAA);
        /* Eight loads were quicker than the instruction that gathers. */
        const uint32_t *codes = slab->codes + place;
#define AT(i) high_half(limits + codes[i])
        __m256i limit = _mm256_setr_epi32(AT(0), AT(1), AT(2), AT(3), AT(4), AT(5), AT(6), AT(7));
        limit = _mm256_or_si256(limit, _mm256_set1_epi32(1));
        if (_mm256_movemask_epi8(_mm256_cmpeq_epi32(_mm256_min_epu32(high, limit), high)))
            break;
        even = _mm256_add_epi64(even, _mm256_set1_epi64x(8 * G));
    }
    return place;
}
#endif

/* Return the first place from this one on whose priority is within its limit, or else the end. */
static size_t next_within(const Slab *slab, size_t place, const uint64_t *limits)
{
    while (place < slab->count) {
        size_t end = slab->count;
#ifdef FOR_AVX2
        if (__builtin_cpu_supports("avx2")) {
            place = skip_by_eights(slab, place, limits);
            end = smaller(place + 8, end);
        }
#endif
        for (; place < end; place++)
            if (mix(slab->word + place * G) <= limits[slab->codes[place]])
                return place;
    }
    return place;
}

/* The labels are lines of equal length. Each is consecutive rows, from its entry in `firsts`. */
static void sieve_labels(const Labels *labels, const uint64_t *firsts, size_t n_lines, uint64_t key,
                         const uint64_t *limits, Words *found)
{
    const size_t length = labels->length / n_lines;
    const uint8_t *where = labels->where.buf;
    Slab slab;
    for (size_t line = 0; line < n_lines; line++) {
        for (size_t start = 0; start < length; start += SLAB) {
            const size_t at = line * length + start;
            const uint64_t first = firsts[line] + start;
            slab.count = smaller(SLAB, length - start);
            slab.word = key + (first + 1) * G;
            load(labels, at, slab.count, slab.codes);
            for (size_t i = 0; (i = next_within(&slab, i, limits)) < slab.count; i++) {
                /* A limit of 0 admits no row, not even the one in 2**64 whose priority is 0. */
                if (!limits[slab.codes[i]] || (where && !where[at + i]))
                    continue;
                uint64_t *entry = extend(found, 2);
                if (!entry)
                    return;
                entry[0] = first + i;
                entry[1] = slab.codes[i];
            }
        }
    }
}

static PyObject *sieve(PyObject *module, PyObject *args)
{
    Labels labels;
    Py_buffer firsts, limits;
    unsigned long long key;
    Words found = {0};
    if (!PyArg_ParseTuple(args, LABELS_FORMAT "y*Ky*", LABELS_FIELDS(labels), &firsts, &key, &limits))
        return NULL;
    const size_t n_lines = (size_t)firsts.len / 8;
    int fits = check_labels(&labels) && n_lines && labels.length % n_lines == 0 &&
               holds(&firsts, n_lines) && holds(&limits, (size_t)labels.n_values + 1);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        sieve_labels(&labels, firsts.buf, n_lines, key, limits.buf, &found);
        Py_END_ALLOW_THREADS
    }
    release_labels(&labels);
    PyBuffer_Release(&firsts);
    PyBuffer_Release(&limits);
    return fits ? as_bytes(&found) : refuse();
}

/* ---- The sieve for shared chunks ---- */

/* The labels lie chunk after chunk. Place `i` of chunk `t` is the row `corners[t] + offsets[i]`. */
typedef struct {
    const uint64_t *numbers, *corners, *offsets;
    size_t count, length;
    uint64_t chunk_key, row_key;
    const double *cutoffs; /* One for each code, and none negative. */
} Chunks;

/* A row that may arrive in time. The result is an array of these. */
typedef struct {
    uint64_t priority, place, code, cell_size;
} Leader;

#define LEADER_WORDS (sizeof(Leader) / 8)

/* The rows of one code in the chunk at hand, of which the first `wanted` are kept in a heap. */
typedef struct {
    size_t heap, wanted, kept;
} Cell;

/* Space for one chunk. `sizes` and `is_early` have an entry for each code, and are left as zeros. */
typedef struct {
    uint32_t *codes, *places, *early, *sizes;
    uint8_t *is_early;
    Cell *cells;
} Scratch;

static inline double uniform_of(uint64_t key, uint64_t step)
{
    return (double)(int64_t)((priority_of(key, step) >> 11) + 1) / 9007199254740992.0;
}

/* Return how many rows of a cell arrive by the cut-off, or just possibly one more. */
static size_t count_arrivals(uint64_t key, size_t size, double cutoff)
{
    double time = 0;
    size_t step = 0;
    for (; step < size; step++) {
        time -= log(uniform_of(key, step)) / (double)(size - step);
        if (!(time <= cutoff * SLACK))
            break;
    }
    return step;
}

/* Put a row in place of the top of a heap, whose top has the highest priority. */
static void replace_top(Leader *heap, size_t length, Leader row)
{
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < length; at = child) {
        child += child + 1 < length && heap[child + 1].priority > heap[child].priority;
        if (heap[child].priority <= row.priority)
            break;
        heap[at] = heap[child];
    }
    heap[at] = row;
}

static void push(Leader *heap, size_t length, Leader row)
{
    size_t at = length;
    for (; at && heap[(at - 1) / 2].priority < row.priority; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = row;
}

static void sort_heap(Leader *heap, size_t length)
{
    while (length > 1) {
        Leader last = heap[--length];
        heap[length] = heap[0];
        replace_top(heap, length, last);
    }
}

/* No cell's size times its cut-off is more than this, which takes less time than counting. */
static double sum_of_cutoffs(const uint32_t *codes, size_t length, const double *cutoffs)
{
    double sums[4] = {0};
    size_t i = 0;
    for (; i + 4 <= length; i += 4)
        for (size_t lane = 0; lane < 4; lane++)
            sums[lane] += cutoffs[codes[i + lane]];
    for (; i < length; i++)
        sums[0] += cutoffs[codes[i]];
    return (sums[0] + sums[1] + sums[2] + sums[3]) * SLACK;
}

/* Count a chunk's cells, and list those whose first row may arrive in time. Return how many. */
static size_t find_early_cells(const Scratch *s, size_t length, size_t n_codes, const double *cutoffs,
                               double least_wait)
{
    size_t n_early = 0;
    for (size_t i = 0; i < length; i++)
        s->sizes[s->codes[i]]++;
    /* Go through the codes or the rows, whichever are fewer. A cell's first visit clears its size. */
    const int by_code = n_codes < length;
    for (size_t i = 0; i < smaller(n_codes, length); i++) {
        const uint32_t code = by_code ? (uint32_t)i : s->codes[i], size = s->sizes[code];
        s->sizes[code] = 0;
        if (size * cutoffs[code] >= least_wait && size) {
            s->early[n_early++] = code;
            s->cells[code].wanted = size;
        }
    }
    return n_early;
}

static void sieve_chunk(const Labels *labels, const Chunks *chunks, size_t chunk, const Scratch *s,
                        double latest, Words *found)
{
    const size_t start = chunk * chunks->length, first = found->length / LEADER_WORDS;
    const size_t length = smaller(chunks->length, labels->length - start);
    const uint64_t key = priority_of(chunks->chunk_key, chunks->numbers[chunk]);
    const size_t n_codes = (size_t)labels->n_values + 1;
    /* The first wait is -log(uniform), which is never less than 1 - uniform. */
    const double uniform = uniform_of(key, 0);
    if ((double)length * latest * SLACK < 1 - uniform)
        return;
    load(labels, start, length, s->codes);
    if (length < n_codes && sum_of_cutoffs(s->codes, length, chunks->cutoffs) < 1 - uniform)
        return;
    const size_t n_early = find_early_cells(s, length, n_codes, chunks->cutoffs, -log(uniform) / SLACK);
    size_t end = first, n_places = 0;
    for (size_t i = 0; i < n_early; i++) {
        const uint32_t code = s->early[i];
        const size_t size = s->cells[code].wanted;
        s->cells[code] = (Cell){end, count_arrivals(key, size, chunks->cutoffs[code]), 0};
        s->sizes[code] = (uint32_t)size;
        s->is_early[code] = s->cells[code].wanted > 0;
        end += s->cells[code].wanted;
    }
    if (end > first && extend(found, (end - first) * LEADER_WORDS)) {
        for (size_t i = 0; i < length; i++) { /* With no branch, as none could be predicted. */
            s->places[n_places] = (uint32_t)i;
            n_places += s->is_early[s->codes[i]];
        }
    }
    Leader *leaders = (Leader *)found->words;
    for (size_t i = 0; i < n_places; i++) {
        const uint32_t place = s->places[i], code = s->codes[place];
        const uint64_t row = chunks->corners[chunk] + chunks->offsets[place];
        const Leader leader = {priority_of(chunks->row_key, row), start + place, code, s->sizes[code]};
        Cell *cell = &s->cells[code];
        if (cell->kept < cell->wanted)
            push(leaders + cell->heap, cell->kept++, leader);
        else if (leader.priority < leaders[cell->heap].priority)
            replace_top(leaders + cell->heap, cell->kept, leader);
    }
    for (size_t i = 0; i < n_early; i++) {
        const uint32_t code = s->early[i];
        if (s->cells[code].kept)
            sort_heap(leaders + s->cells[code].heap, s->cells[code].kept);
        s->sizes[code] = s->is_early[code] = 0;
    }
}

static void sieve_chunks(const Labels *labels, const Chunks *chunks, Words *found)
{
    const size_t n_codes = (size_t)labels->n_values + 1, length = chunks->length;
    const Scratch s = {
        .codes = malloc(length * sizeof *s.codes),
        .places = malloc(length * sizeof *s.places),
        .early = malloc(smaller(length, n_codes) * sizeof *s.early),
        .sizes = calloc(n_codes, sizeof *s.sizes),
        .is_early = calloc(n_codes, sizeof *s.is_early),
        .cells = malloc(n_codes * sizeof *s.cells),
    };
    double latest = 0;
    for (size_t code = 0; code < n_codes; code++)
        latest = fmax(latest, chunks->cutoffs[code]);
    found->failed = !(s.codes && s.places && s.early && s.sizes && s.is_early && s.cells);
    for (size_t chunk = 0; chunk < chunks->count && !found->failed; chunk++)
        sieve_chunk(labels, chunks, chunk, &s, latest, found);
    free(s.codes);
    free(s.places);
    free(s.early);
    free(s.sizes);
    free(s.is_early);
    free(s.cells);
}

static PyObject *sieve_shared(PyObject *module, PyObject *args)
{
    Labels labels;
    Py_buffer numbers, corners, offsets, cutoffs;
    unsigned long long chunk_key, row_key;
    Words found = {0};
    if (!PyArg_ParseTuple(args, LABELS_FORMAT "y*y*y*KKy*", LABELS_FIELDS(labels), &numbers, &corners,
                          &offsets, &chunk_key, &row_key, &cutoffs))
        return NULL;
    const Chunks chunks = {
        numbers.buf, corners.buf, offsets.buf, (size_t)corners.len / 8, (size_t)offsets.len / 8,
        chunk_key,   row_key,     cutoffs.buf,
    };
    int fits = check_labels(&labels) && chunks.length && chunks.length <= MOST_VALUES &&
               chunks.count == (labels.length + chunks.length - 1) / chunks.length &&
               holds(&numbers, chunks.count) && holds(&corners, chunks.count) &&
               holds(&offsets, chunks.length) && holds(&cutoffs, (size_t)labels.n_values + 1);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        sieve_chunks(&labels, &chunks, &found);
        Py_END_ALLOW_THREADS
    }
    release_labels(&labels);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&corners);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&cutoffs);
    return fits ? as_bytes(&found) : refuse();
}

/* _loops.pyi describes the arguments and the results. */
static PyMethodDef functions[] = {
    {"bounds", bounds, METH_VARARGS, NULL},
    {"count", count, METH_VARARGS, NULL},
    {"sieve", sieve, METH_VARARGS, NULL},
    {"sieve_shared", sieve_shared, METH_VARARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_methods = functions};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
