// The native methods of Service.java.
#include <jni.h>
#include <stdlib.h>
#include <string.h>

JNIEXPORT jint JNICALL Java_acme_Service_tokenize(JNIEnv *env, jclass type, jstring text,
                                                  jboolean leaks) {
  char *volatile tokens = calloc(1, 200);
  (*env)->GetStringUTFRegion(env, text, 0, 7, tokens);
  jint length = (jint)strlen(tokens);
  if (!leaks) free(tokens);
  return length;
}

JNIEXPORT jint JNICALL Java_acme_Service_measure(JNIEnv *env, jclass type, jstring text,
                                                 jboolean leaks) {
  const char *letters = (*env)->GetStringUTFChars(env, text, NULL);
  jint length = (jint)strlen(letters);
  if (!leaks) (*env)->ReleaseStringUTFChars(env, text, letters);
  return length;
}

JNIEXPORT void JNICALL Java_acme_Service_pin(JNIEnv *env, jclass type, jobject object) {
  (*env)->NewGlobalRef(env, object);
}
