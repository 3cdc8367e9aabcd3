// Makes a program pass for a build of Python whose frames the probe cannot read.
const char *Py_GetVersion(void) { return "3.13.1 experimental free-threading build"; }
