import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** Keeps direct buffers, in code that Java 8 can compile. */
public class Buffers {
    static final List<ByteBuffer> KEPT = new ArrayList<>();

    public static void main(String[] arguments) throws Exception {
        while (true) {
            KEPT.add(ByteBuffer.allocateDirect(4096));
            Thread.sleep(2);
        }
    }
}
