#!/bin/bash
# The calls that Slurm's clients make, and the commonest that people type, on an empty queue with four GPUs.
# calls.txt is what Debian's Slurm prints for them: see record.py.
# shellcheck disable=SC2016  # the jobs expand these
call() {
    echo "\$ ${*@Q}" | sed -E "s/'([-A-Za-z0-9_=,.:%@]+)'/\1/g"
    "$@" 2>/dev/null || echo failed
}

# reach ID STATE: waits until accounting, too, has it.
reach() {
    until sacct -nXP -j "$1" -o State | grep -q "^$2"; do sleep 0.1; done
}

printf '#!/bin/sh\n#SBATCH --gpus=1 --time=90\nsleep 600\n' >long.sh
call sbatch --parsable --job-name run --output '%j.log' --export=ALL --comment rule_a --ntasks=1 --wrap=true
call sbatch --parsable -J run --wrap 'exit 3'
call sbatch long.sh
call sbatch --hold <long.sh
call sbatch -J next -d afterok:3 long.sh
reach 1 COMPLETED && reach 2 FAILED && reach 3 RUNNING && reach 5 PENDING

call sacct -o JobID,State,NodeList --parsable2 -X -j 1 -j 2 -j 3 -j 4
call sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State \
    --starttime 2020-01-01T00:00 --endtime now --name run
call sacct -X -j 1,2 -o JobID,JobName%20,Partition,State,ExitCode
call sacct -X -p -j 3 -o jobid,timelimit,end
call sacct -X -b -j 2
call sacct -j 2 -n -X -o nodelist%-30
call sacct -j 2.0 --format=Reason --noheader
call sacct -n -j 999
call squeue --noheader -o '%i %t' -t all -u "$(id -un)" -S i
call squeue '--format=%i|%T' --states=all --noheader --name run -S i
call squeue --me -j 3,4
call squeue -h -t PD -o '%.6i %10j %r %l' -S i
call squeue -j 999
call sinfo -o %P
call sinfo
call sinfo -h -N -o '%N %G'
call scontrol show hostnames 'a[08-10],b'
call scontrol release 99
call scontrol hold 5
call scancel 4 5
reach 5 CANCELLED
call sacct -nXP -j 4 -o JobID,State,ExitCode,Elapsed

cat >steps.sh <<'END'
#!/bin/bash
#SBATCH --ntasks-per-node=2 --gres=gpu:2 -o steps.out
srun sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $SLURM_NTASKS_PER_NODE $SLURM_STEP_ID' | sort
srun -l -n2 --gpus-per-task=1 sh -c 'echo $CUDA_VISIBLE_DEVICES | tr , " " | wc -w' | sort
srun -o 'task-%t-%s.out' sh -c 'echo $SLURM_STEP_NODELIST; exit $((SLURM_PROCID * 5))' 2>/dev/null
echo "$? $(cat task-0-2.out task-1-2.out | xargs)"
exit 7
END
call sbatch --wait steps.sh
call head -5 steps.out

call sbatch --array=0-5%1 -J array long.sh
reach 7_0 RUNNING
call squeue -h -n array -o '%i %t %K %F' -S i
call scancel 7_4
call squeue -h -r -n array -o '%i %t' -S i
call scancel 3 7
