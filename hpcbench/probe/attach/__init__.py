"""Measuring a training script that has no Recorder in it, from outside.

`session` attaches and stops the script; `hooks` turns what torch and its libraries do into calls
of `loop`, which finds the steps and feeds the counter. Nothing here imports torch before the script
does, since a script may set variables for it first.
"""
