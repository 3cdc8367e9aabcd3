import java.util.ArrayList;
import java.util.List;

/** Keeps arrays, and makes its own full collections if it is given any argument. */
public class LiveLeak {
  static final List<byte[]> KEPT = new ArrayList<>();

  public static void main(String[] arguments) throws InterruptedException {
    System.out.println("up");
    for (int i = 0; i < 3000; i++) {
      KEPT.add(new byte[40000]);
      if (arguments.length > 0 && i % 25 == 0) System.gc();
      Thread.sleep(20);
    }
  }
}
