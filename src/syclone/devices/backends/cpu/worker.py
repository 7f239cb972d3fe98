"""The thread pool's worker loop, as LLVM IR: claim tasks from a ring buffer of steps.

Steps run strictly in order. One word, the cursor, holds the index of the current step and of its
next task, so one atomic add claims a task. The worker that finishes a step's last task advances the
cursor. No worker waits for one that holds no task, so workers may sleep or exit at any time.
"""

from syclone.lang.codegen.llvm.ir_builder import ModuleBuilder, Register

RING_SIZE = 1 << 13
"""Maximum queued steps."""
STEP_FIELDS = FUNCTION, ARGUMENTS, GROUPS, TASKS, SIGNAL = range(5)
"""The 64-bit fields of a step. Completion of a step with `SIGNAL` set is reported to the host."""
CURSOR, FINISHED, QUEUED, STOP, STEPS = range(0, 80, 16)
"""Indices of the 64-bit words of shared state, padded to separate cache lines."""
TASK_BITS = 24
CLOSED = 1 << TASK_BITS - 1
"""The cursor's task index until a worker has observed that the step is queued."""
IDLE, SIGNALLED = range(2)


def generate_worker_source(is_x86: bool) -> str:
    code = ModuleBuilder()
    with code.define_function("run_tasks", "i32", "ptr", "ptr", "i32") as parameters:
        state, local, spin_limit = parameters
        _emit_worker_loop(state, local, spin_limit, is_x86)
    # Python has no loads and stores with acquire and release ordering.
    with code.define_function("publish_steps", "void", "ptr", "i64") as (state, count):
        _store_word(state, QUEUED, count)
        code.append_line("ret void")
    with code.define_function("get_progress", "i64", "ptr") as (state,):
        code.append_line(f"ret {_load_word(state, CURSOR) >> TASK_BITS}")
    # A step whose arguments are C's `memmove`, a destination, a source and a size.
    with code.define_function("copy_memory", "void", "ptr", "ptr", "i32", "i32") as (table, *_):
        memmove, destination, source = (
            table.offset_pointer("i64", i).emit_load("ptr") for i in range(3)
        )
        nbytes = table.offset_pointer("i64", 3).emit_load("i64")
        code.append_line(f"call ptr {memmove.name}({destination}, {source}, {nbytes})")
        code.append_line("ret void")
    return str(code)


def _emit_worker_loop(state: Register, local: Register, spin_limit: Register, is_x86: bool) -> None:
    """Return after `spin_limit` polls without a task, or after finishing a step with a signal."""
    code = state.builder
    spin_count, outcome = code.allocate_variable("i32"), code.allocate_variable("i32")
    spin_count.store_value(spin_limit.coerce_operand(0))
    outcome.store_value(spin_limit.coerce_operand(IDLE))

    def emit_claim() -> None:
        ticket = _fetch_increment(state, CURSOR)
        step_index, task = ticket >> TASK_BITS, ticket & (1 << TASK_BITS) - 1
        tasks = _load_field(state, step_index, TASKS)
        # The ring slot of a stale ticket may have been reused. The cursor has then advanced.
        current = (_load_word(state, CURSOR) >> TASK_BITS).emit_compare("eq", step_index)
        with code.emit_if(current & task.emit_compare("ult", tasks)):
            signal = _load_field(state, step_index, SIGNAL)
            _emit_task(state, step_index, local, task, tasks)
            spin_count.store_value(spin_limit.coerce_operand(0))
            with code.emit_if((_fetch_increment(state, FINISHED) + 1).emit_compare("eq", tasks)):
                _store_word(state, FINISHED, step_index.coerce_operand(0))
                _store_word(state, CURSOR, step_index + 1 << TASK_BITS | CLOSED)
                outcome.store_value(signal.emit_cast("trunc", "i32"))

    def emit_spin() -> None:
        with code.emit_if(
            task.emit_compare("uge", CLOSED)
            & step_index.emit_compare("ult", _load_word(state, QUEUED))
        ):
            pointer, opened = state.offset_pointer("i64", CURSOR), step_index << TASK_BITS
            code.emit_instruction(
                "pair", 0, f"cmpxchg {pointer}, {cursor}, {opened} acq_rel monotonic"
            )
        spin_count.store_value(spin_count.load_value() + 1)
        if is_x86:
            code.emit_call("llvm.x86.sse2.pause", "void", 0)
        else:
            code.emit_call("llvm.aarch64.isb", "void", 0, spin_limit.coerce_operand(15))

    with code.emit_loop() as proceed_if:
        proceed_if(
            spin_count.load_value().emit_compare("ult", spin_limit)
            & outcome.load_value().emit_compare("eq", IDLE)
        )
        proceed_if(_load_word(state, STOP).emit_compare("eq", 0))
        cursor = _load_word(state, CURSOR)
        step_index, task = cursor >> TASK_BITS, cursor & (1 << TASK_BITS) - 1
        code.emit_if_else(
            task.emit_compare("ult", _load_field(state, step_index, TASKS)), emit_claim, emit_spin
        )
    code.append_line(f"ret {outcome.load_value()}")


def _emit_task(
    state: Register, step_index: Register, local: Register, task: Register, tasks: Register
) -> None:
    """Task sizes decrease linearly within a step, so that the workers finish together."""
    groups = _load_field(state, step_index, GROUPS)

    def get_first_group(task: Register) -> Register:
        remaining = tasks - task
        return (
            groups - remaining - (groups - tasks) * remaining * remaining / (tasks * tasks)
        ).emit_cast("trunc", "i32")

    function, table = (
        _load_field(state, step_index, i).emit_cast("inttoptr", "ptr")
        for i in (FUNCTION, ARGUMENTS)
    )
    first, end = get_first_group(task), get_first_group(task + 1)
    state.builder.append_line(f"call void {function.name}({table}, {local}, {first}, {end})")


def _load_field(state: Register, step_index: Register, field: int) -> Register:
    return _load_word(state, (step_index & RING_SIZE - 1) * len(STEP_FIELDS) + (STEPS + field))


def _load_word(state: Register, word: Register | int) -> Register:
    return state.builder.emit_instruction(
        "i64", 0, f"load atomic i64, {state.offset_pointer('i64', word)} acquire, align 8"
    )


def _store_word(state: Register, word: int, value: Register) -> None:
    state.builder.append_line(
        f"store atomic {value}, {state.offset_pointer('i64', word)} release, align 8"
    )


def _fetch_increment(state: Register, word: int) -> Register:
    return state.builder.emit_instruction(
        "i64", 0, f"atomicrmw add {state.offset_pointer('i64', word)}, i64 1 acq_rel"
    )
