"""One run as a shell script that needs no megasweep."""

from megasweep.launchers.exporting.script import Format, script_for, write_script

__all__ = ["Format", "script_for", "write_script"]
