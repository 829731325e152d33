"""Reading a user's job script. Nothing here runs it.

`directives` reads its #SBATCH lines and `defaults` makes settings of them. `shell` splits the rest
into commands, `steps` puts those in the order in which they run, and `training` finds the one that
trains. `hazards` finds the lines that would change files, and `resizing` the literal sizes.
"""
