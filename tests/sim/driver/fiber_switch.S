/*
 * fiber_switch(save, load) pushes the registers that a call must preserve, stores the stack pointer
 * in *save, and pops them from the stack at `load`.
 *
 * fiber_prepare(top, start, fiber) gives a stack pointer from which fiber_switch() enters
 * start(fiber), by way of `enter`. `top` is aligned to 16 bytes.
 */
    .text
    .globl fiber_switch, fiber_prepare
    .hidden fiber_switch, fiber_prepare
    .type fiber_switch, %function
    .type fiber_prepare, %function

#if defined(__x86_64__)

fiber_switch:
    push %rbp
    push %rbx
    push %r12
    push %r13
    push %r14
    push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15
    pop %r14
    pop %r13
    pop %r12
    pop %rbx
    pop %rbp
    ret

fiber_prepare:
    lea -56(%rdi), %rax
    mov %rsi, 0(%rax)       /* r15 */
    mov %rdx, 8(%rax)       /* r14 */
    movq $0, 40(%rax)       /* rbp: backtraces end here */
    lea enter(%rip), %rcx
    mov %rcx, 48(%rax)
    ret

enter:
    mov %r14, %rdi
    call *%r15

#elif defined(__aarch64__)

fiber_switch:
    stp x29, x30, [sp, -160]!
    stp x19, x20, [sp, 16]
    stp x21, x22, [sp, 32]
    stp x23, x24, [sp, 48]
    stp x25, x26, [sp, 64]
    stp x27, x28, [sp, 80]
    stp d8, d9, [sp, 96]
    stp d10, d11, [sp, 112]
    stp d12, d13, [sp, 128]
    stp d14, d15, [sp, 144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp d14, d15, [sp, 144]
    ldp d12, d13, [sp, 128]
    ldp d10, d11, [sp, 112]
    ldp d8, d9, [sp, 96]
    ldp x27, x28, [sp, 80]
    ldp x25, x26, [sp, 64]
    ldp x23, x24, [sp, 48]
    ldp x21, x22, [sp, 32]
    ldp x19, x20, [sp, 16]
    ldp x29, x30, [sp], 160
    ret

fiber_prepare:
    adr x3, enter
    stp xzr, x3, [x0, -160]! /* x29: backtraces end here; x30 */
    stp x1, x2, [x0, 16]     /* x19, x20 */
    ret

enter:
    mov x0, x20
    blr x19

#else
#error "The simulator's fibers exist only for x86-64 and AArch64"
#endif

    .section .note.GNU-stack, "", %progbits
