// Runs a native hazard for Hazards.java.
#include <dlfcn.h>
#include <jni.h>

#include "hazard.h"

JNIEXPORT void Java_Hazards_provoke(JNIEnv *env, jclass owner, jstring name) {
  (void)owner;
  const char *text = (*env)->GetStringUTFChars(env, name, NULL);
  void (*hazard)(void) = dlsym(RTLD_DEFAULT, text);
  REQUIRE(hazard);
  alarm(60);
  hazard();
  (*env)->ReleaseStringUTFChars(env, name, text);
}
