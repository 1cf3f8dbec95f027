"""Starting, watching and ending the processes of a job.

Each machine has a `launcher`, which never imports torch. For each attempt it starts a `keeper`, the parent of that
machine's workers. The launcher of machine 0 also runs the `coordinator`, which hears from all and decides for all.
"""
