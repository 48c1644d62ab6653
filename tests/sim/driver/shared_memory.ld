/*
 * Gathers the kernels' __shared__ variables, so that each block can find them dirty. They are the
 * library's only static variables inside C++ functions, whose names all begin _ZZ. A section
 * attribute would be simpler, but GCC before 14 ignores one in a template.
 */
SECTIONS
{
    .shared_memory (NOLOAD) : ALIGN(16)
    {
        HIDDEN(shared_memory_start = .);
        *(.bss._ZZ*)
        . = ALIGN(16);
        HIDDEN(shared_memory_end = .);
    }
}
INSERT BEFORE .bss;
