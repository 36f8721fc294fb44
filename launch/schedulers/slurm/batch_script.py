"""The shell code of a training job's batch script. It needs only bash, coreutils and SLURM's commands.

The script runs as two processes. The `keepstep_job` subshell waits for the run folder, runs the user's setup and starts
the agents. The main shell opens nothing in the run folder, so that no outage can block it. It handles the signals, and
requeues a job that reaches its end with no successor. All shell names start with `keepstep_`, since the user's setup
runs in the same shell.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from keepstep.launch.schedulers.base import STORAGE_EXIT_CODE
from keepstep.launch.schedulers.slurm import client, environment
from keepstep.run.folder import RunFolder

_STORAGE = r"""
# A folder that is absent or forbidden is a mistake in the setup, and not an outage.
keepstep_storage_is_out() {
    local probe=$keepstep_run/logs/.probe-$SLURM_JOB_ID error
    if error=$(LC_ALL=C dd if="$keepstep_run/config.yaml" of="$probe" conv=fsync 2>&1); then
        rm -f "$probe"
        return 1
    fi
    [[ ! $error =~ "No such file"|"Not a directory"|"Permission denied" ]]
}

keepstep_wait_for_storage() {
    while keepstep_storage_is_out; do sleep 2; done
}

# Whether the newest job in the run folder is another one, or has been told to stop.
keepstep_is_settled() {
    local records=("$keepstep_run"/jobs/[0-9]*.json) record
    record=$(<"${records[-1]}") || return 1
    [[ $record == *"\"id\": \""* && $record != *"\"id\": \"$SLURM_JOB_ID\""* || -e ${records[-1]%.json}.stop ]]
}
"""

_SCHEDULER = r"""
keepstep_slurm() (
    unset @FILTERS@
    SLURM_TIME_FORMAT=%s exec "$@"
)

keepstep_ask() {
    local pause
    [[ $SLURM_JOB_ID ]] || return
    for pause in 0 2 4; do
        sleep "$pause"
        keepstep_slurm squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --Format="$1" && return
    done
}

keepstep_requeue() {
    local outcome="It has been requeued too often (recovery.max_restarts)."
    if ((${SLURM_RESTART_COUNT:-0} < keepstep_most_requeues)); then
        outcome=$(keepstep_slurm scontrol requeue "$SLURM_JOB_ID" 2>&1) && outcome="Requeued it."
    fi
    echo "keepstep: The job ends with no successor. $outcome" >>"$keepstep_log" &
}

# While the job runs, any signal means: save and go on. The agents ask SLURM why.
keepstep_on_signal() {
    local state restarts preempted reason answer
    trap "" TERM USR1 USR2
    read -r state restarts preempted reason < <(keepstep_ask State:30,RestartCnt:30,PreemptTime:30,Reason:30)
    if [[ $state == RUNNING ]]; then
        keepstep_slurm scancel --signal=USR2 "$SLURM_JOB_ID"
    elif [[ $restarts == "${SLURM_RESTART_COUNT:-0}" && ($reason == TimeLimit || $preempted == [0-9]*) ]]; then
        read -r -t 2 answer < <(keepstep_is_settled && echo settled)
        [[ $answer ]] || keepstep_requeue
    fi
    trap keepstep_on_signal TERM USR1 USR2
}

# Requeues the job if the agents have asked for that, but could not reach SLURM themselves.
keepstep_requeue_if_queued() {
    local state restarts
    [[ $(<"$keepstep_run/state.json") == *"\"state\": \"queued\""* ]] && ! keepstep_is_settled || return 0
    read -r state restarts < <(keepstep_ask State:30,RestartCnt:30)
    [[ $state != RUNNING || $restarts != "${SLURM_RESTART_COUNT:-0}" ]] || keepstep_requeue
}
"""

# The Python counterparts of these two functions are `environment.of_first_job` and `client._run_through`.
_RELAY = r"""
# Submits standard input in the environment of the first job. The arguments are more variables, as NAME=VALUE.
keepstep_sbatch() (
    keepstep_program=$(command -v sbatch)
    keepstep_copies=("${!@COPY@@}")
    for keepstep_name in $(compgen -e); do
        case $keepstep_name in
            SLURM_CONF | @COPY@*) ;;
            @JOB_SCOPED@) export -n "$keepstep_name" ;;
            *) [[ ! $keepstep_copies ]] || export -n "$keepstep_name" ;;
        esac
    done
    for keepstep_name in "${keepstep_copies[@]}"; do
        export "${keepstep_name#@COPY@}=${!keepstep_name}" 2>/dev/null
    done
    (($# == 0)) || export "$@"
    exec "$keepstep_program" --parsable
)

# Runs SLURM commands for agents that have none. Of two relays, the one that renames a file serves it.
keepstep_relay() {
    local ask name fields output error code
    trap "" TERM USR1 USR2
    while :; do
        for ask in "$@RELAY@"/*.ask; do
            name=${ask%.ask}
            [[ -e $ask ]] && mv "$ask" "$name.taken" && mapfile -d "" fields <"$name.taken" || continue
            if [[ ${fields[1]} == sbatch ]]; then
                output=$(printf %s "${fields[0]}" | keepstep_sbatch "${fields[@]:2}" 2>"$name.error")
            else
                output=$(keepstep_slurm "${fields[@]:1}" 2>"$name.error")
            fi
            code=$?
            error=$(<"$name.error")
            printf "%s\0" "$code" "$output" "$error" >"$name.draft" && mv "$name.draft" "$name.answer"
            rm -f "$name.taken" "$name.error"
        done
        sleep 0.5
    done </dev/null &>/dev/null
}
"""

_START = r"""
set +eu
unset IFS
# Newer releases of SLURM set this themselves.
[[ $SLURM_JOB_END_TIME ]] || read -r SLURM_JOB_END_TIME < <(keepstep_ask EndTime:30)
export SLURM_JOB_END_TIME
export @RELAY@=$keepstep_run/jobs/.relay-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
while ! mkdir -m 700 "$@RELAY@" && keepstep_storage_is_out; do sleep 2; done
keepstep_relay &
keepstep_relay_pid=$!
disown
"""

_SECOND_RELAY = r"""
# A second relay, for when the batch host is lost.
if ((SLURM_JOB_NUM_NODES > 1)); then
    keepstep_source="$(declare -f keepstep_slurm keepstep_sbatch keepstep_relay); keepstep_relay"
    keepstep_step=(--overlap --nodes=1 --ntasks=1 --exclude="$SLURMD_NODENAME" --export=ALL --job-name=keepstep-relay)
    srun "${keepstep_step[@]}" bash -c "$keepstep_source" &>/dev/null &
    keepstep_step_pid=$!
fi
"""

_AGENTS = r"""
keepstep_agents
keepstep_agents_code=$?
keepstep_code=$keepstep_agents_code
# Unless the agents have ended the run, one more process arranges the next job. An outage is waited out.
while ((keepstep_code != 0)); do
    keepstep_wait_for_storage
    keepstep_one_agent --after "$keepstep_agents_code"
    keepstep_code=$?
    ((keepstep_code == @STORAGE_EXIT_CODE@)) || keepstep_storage_is_out || break
    sleep 2
done
((keepstep_code != 0)) || keepstep_requeue_if_queued
kill -KILL "$keepstep_relay_pid"
[[ ! $keepstep_step_pid ]] || kill "$keepstep_step_pid"
rm -rf "$@RELAY@"
exit "$keepstep_code"
"""

_MAIN = r"""
# In a process group of its own, srun is spared by scancel --full. On a TERM it would kill the agents unsaved.
trap keepstep_on_signal TERM USR1 USR2
set -m
keepstep_job &
keepstep_job_pid=$!
set +m
# A signal interrupts the wait.
while kill -0 "$keepstep_job_pid" 2>/dev/null; do wait "$keepstep_job_pid"; done
wait "$keepstep_job_pid"
"""


@dataclass(frozen=True)
class Plan:
    agent: Sequence[str]  # the agent's command line
    srun: Sequence[str]  # srun's options
    setup: Sequence[str]  # shell code
    most_requeues: int
    logs_output: bool  # the script redirects its output to the job's log, unless the user has named a file
    logs_errors: bool
    in_container: bool  # if so, the agents may lack SLURM's commands, and the batch script may lack the agents' Python


def body(run: RunFolder, plan: Plan) -> str:
    """The script below the #SBATCH lines."""
    srun, agent = shlex.join(["srun", *plan.srun]), shlex.join(plan.agent)
    one_agent = agent
    if plan.in_container:
        srun += " --overlap"  # share the nodes with the second relay's job step
        one_agent = f'{srun} --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" {agent}'
    lines = [
        f"keepstep_run={shlex.quote(str(run.path))}",
        "keepstep_log=$keepstep_run/logs/job-$SLURM_JOB_ID.log",
        f"keepstep_most_requeues={plan.most_requeues}",
        f"\nkeepstep_agents() {{\n    {srun} {agent}\n}}",
        f'\nkeepstep_one_agent() {{\n    {one_agent} "$@"\n}}',
        _fill(_STORAGE + _SCHEDULER + _RELAY),
        "keepstep_job() {",
        "trap : TERM USR1 USR2",
        "keepstep_wait_for_storage",
    ]
    if plan.logs_output:
        lines.append('exec >>"$keepstep_log"')
    if plan.logs_output and plan.logs_errors:
        lines.append("exec 2>&1")
    lines += ["", "# setup", *plan.setup, _fill(_START)]
    if plan.in_container:
        lines.append(_SECOND_RELAY)
    return "\n".join([*lines, _fill(_AGENTS), "}", _MAIN])


def _fill(template: str) -> str:
    """Replaces the @NAME@ placeholders with constants. Never pass it a user's text."""
    constants = {
        "@FILTERS@": " ".join(f"${{!{prefix}@}}" for prefix in client.FILTER_PREFIXES),
        "@RELAY@": client.RELAY_VARIABLE,
        "@COPY@": environment.COPY_PREFIX,
        "@JOB_SCOPED@": " | ".join(environment.JOB_SCOPED),
        "@STORAGE_EXIT_CODE@": str(STORAGE_EXIT_CODE),
    }
    for placeholder, value in constants.items():
        template = template.replace(placeholder, value)
    return template
