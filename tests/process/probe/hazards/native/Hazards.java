import java.nio.ByteBuffer;

/** Allocates under interpreted and compiled frames, and has the native hazards run in a JVM. */
public class Hazards {
  static native void provoke(String name);

  static void underCompiledFrames(int depth, boolean leaks) {
    if (depth > 0) underCompiledFrames(depth - 1, leaks);
    else if (leaks) provoke("plant");
    else ByteBuffer.allocateDirect(64);
  }

  static void doRound(String[] arguments) throws InterruptedException {
    for (int i = 0; i <= 100; i++) underCompiledFrames(20, i == 100);
    for (int i = 2; i < arguments.length; i++) provoke(arguments[i]);
    Thread.sleep(20);
  }

  /** As a live service, it does a round for each line that it reads, and answers with one. */
  static void serve(String[] arguments) throws Exception {
    for (System.out.println(); System.in.read() >= 0; System.out.println()) doRound(arguments);
  }

  /** Its arguments are the library, the number of rounds or "serve", and the hazards. */
  public static void main(String[] arguments) throws Exception {
    System.load(arguments[0]);
    Thread.sleep(1000); // the probe joins a JVM once that has started
    if (arguments[1].equals("serve")) serve(arguments);
    else for (int round = Integer.parseInt(arguments[1]); round > 0; round--) doRound(arguments);
  }
}
