"""All code that exists only to read an older stored format. The rest of the source knows only the present one."""
